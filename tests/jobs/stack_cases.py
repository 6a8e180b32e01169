"""Small jobs that are awkward to sample. The argument names the one to run. Standard library only."""

import ctypes
import mmap
import multiprocessing
import os
import queue
import sys
import threading
import time

import harness

ODD_NAME = 'a;b "c"\n\u8bad\u7ec3 \x1b[31m[bold]</script>'


def spin(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        sum(range(20000))


def start(function, name=None):
    thread = threading.Thread(target=function, name=name, daemon=True)
    thread.start()
    return thread


class Model:
    def step(self):
        spin(0.02)


def work():
    while harness.running():
        Model().step()


def rest():
    harness.say(f"resting thread {threading.get_native_id()}")
    threading.Event().wait()


def plain():
    start(rest, "resting")
    harness.ready()
    work()


def off_main():
    thread = start(work, "loop")
    harness.ready()
    thread.join()


def late_loop():
    harness.ready()
    harness.wait_for("go")
    work()


def gil_hog():
    start(work, "hog")
    harness.ready()
    while harness.running():
        time.sleep(0.002)


def gil_keeper():
    """Nobody else asks for the GIL, so the hog has it at all times."""

    access = ctypes.PyDLL(None).access  # unlike os.access, it keeps the GIL
    stop = os.fsencode(os.environ["JOB_FOLDER"]) + b"/stop"

    def keep():
        harness.ready()
        while harness.running():
            end = time.monotonic() + 60
            while time.monotonic() < end and access(stop, os.F_OK) != 0:
                spin(0.02)
        batches.put(None)

    batches = queue.Queue()
    start(keep, "hog")
    batches.get()


def briefly(seconds=0.2):
    began = time.monotonic()
    spin(seconds)
    harness.say(f"lived {time.monotonic() - began} used {time.thread_time()}")


def brief_threads():
    harness.ready()
    harness.wait_for("go")
    while harness.running() and not harness.told("enough"):
        start(briefly, "brief").join()
        time.sleep(0.2)
    harness.say("rested")
    harness.wait_for("stop")


def brief_workers():
    """Each lives a little longer than the last, so that even a loaded machine comes to catch some."""
    harness.ready()
    seconds = 0.2
    while harness.running():
        worker = multiprocessing.get_context("fork").Process(target=briefly, args=(seconds,))
        seconds = min(seconds * 1.03, 2)
        worker.start()
        worker.join()


def many_threads():
    for _ in range(600):
        start(threading.Event().wait)
    plain()


def calls_exec():
    harness.ready()
    harness.wait_for("exec")
    script = os.path.join(os.path.dirname(__file__), sys.argv[2])
    os.execv(sys.executable, [sys.executable, script, *sys.argv[3:]])


def recurse(depth):
    if depth:
        return recurse(depth - 1)
    harness.ready()
    harness.wait_for("return")


def deep():
    sys.setrecursionlimit(10000)
    recurse(int(sys.argv[2]))
    work()


def maps_odd_file():
    with open(os.fsencode(os.environ["JOB_FOLDER"]) + b"/caf\xe9.bin", "w+b") as file:
        file.truncate(4096)
        with mmap.mmap(file.fileno(), 4096):
            plain()


def odd_names():
    code = work.__code__.replace(co_name="=" + ODD_NAME, co_filename=ODD_NAME + ".py")
    if hasattr(code, "co_qualname"):
        code = code.replace(co_qualname=code.co_name)
    start(type(work)(code, globals()), ODD_NAME)
    harness.ready()
    harness.wait_for("stop")


def pool():
    with multiprocessing.get_context(sys.argv[2]).Pool(2) as workers:
        workers.map(spin, [0.01] * 4)
        harness.ready()
        while harness.running():
            workers.map(time.sleep, [0.05] * 2)
        workers.close()
        workers.join()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    harness.say("done")
