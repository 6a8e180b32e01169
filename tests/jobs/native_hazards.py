"""Jobs that are hard to sample. The arguments are the case and a build of native_hazards.c."""

import ctypes
import os
import signal
import sys
import threading
import time

import harness

ROUNDS = 1_000_000


def spin(library):
    while harness.running():
        library.spin(ROUNDS)


def waits(library):
    failures = 0
    while harness.running():
        failures += library.count_interruptions(20, ROUNDS // 10)
    harness.say(f"interrupted {failures} times")


def signals(library):
    """Real-time signals queue, so each one that is sent must be heard once."""
    heard, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.signal(signal.SIGRTMIN, lambda *_: None)
    signal.set_wakeup_fd(wakeup)
    while harness.running():
        for _ in range(100):
            signal.pthread_kill(threading.get_ident(), signal.SIGRTMIN)
        assert len(os.read(heard, 1000)) == 100


def vfork(library):
    blocked, release = os.pipe()

    def sleep():
        library.spin(100 * ROUNDS)
        harness.say("blocking")
        os.waitpid(library.sleep_in_vfork(blocked), 0)

    threading.Thread(target=sleep).start()
    spin(library)
    os.write(release, b"x")


def short_threads(library):
    used = []

    def work():
        while time.thread_time() < 0.2:
            library.spin(ROUNDS)
        used.append(time.thread_time_ns())

    harness.wait_for("go")
    for _ in range(6):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    harness.say(f"used {sum(used)} ns")
    harness.wait_for("stop")


def three_threads(library):
    for _ in range(3):
        threading.Thread(target=spin, args=(library,)).start()


def idle_crowd(library):
    stop = threading.Event()
    for _ in range(500):
        threading.Thread(target=stop.wait).start()
    threading.Thread(target=spin, args=(library,)).start()
    harness.wait_for("stop")
    stop.set()


def busy_crowd(library):
    def work():
        while harness.running():
            library.spin(ROUNDS)
            time.sleep(0.5)

    for _ in range(200):
        threading.Thread(target=work).start()


def replaced(library):
    """Calls exec from a thread, which then takes over the process's id."""

    def work():
        while harness.running() and not harness.told("exec"):
            library.spin(ROUNDS)
        os.execv(sys.executable, [sys.executable, os.path.join(os.path.dirname(__file__), "numpy_loop.py")])

    threading.Thread(target=work).start()
    time.sleep(600)


def replaced_again_and_again(library):
    """Both threads are likely to be seized meanwhile: the one that exec removes, and the one that it renames."""

    def work():
        harness.wait_for("exec")
        time.sleep(0.03)
        os.execv(sys.executable, [sys.executable, "-S", *sys.argv[:3], str(int(sys.argv[3]) - 1)])

    if int(sys.argv[3]):
        threading.Thread(target=work).start()
    else:
        harness.say("settled")
    spin(library)


def faults(library):
    while harness.running():
        library.cblas_sscal(256)


def long_wait(library):
    library[f"wait_in_{sys.argv[3]}"]()
    harness.say("returned")
    harness.wait_for("stop")


def named_function(library):
    while harness.running():
        library[sys.argv[3]](ROUNDS)


def main():
    library = ctypes.CDLL(sys.argv[2])
    harness.ready()
    globals()[sys.argv[1]](library)


main()
