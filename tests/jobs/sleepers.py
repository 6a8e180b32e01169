"""Sleeps in one way after another, each in a function of its own, for as long as the test says."""

import asyncio
import ctypes
import fcntl
import os
import queue
import select
import signal
import socket
import subprocess
import sys
import threading
import time

import harness

FOLDER = os.environ.get("JOB_FOLDER", "")
LONG_S = 600


class Interrupted(Exception):
    pass


def reads_pipe():
    os.read(os.pipe()[0], 1)


def polls_pipes():
    poll = select.poll()
    for _ in range(3):
        poll.register(os.pipe()[0], select.POLLIN)
    poll.poll(LONG_S * 1000)


def reads_named_pipe():
    os.mkfifo(f"{FOLDER}/fifo")
    os.read(os.open(f"{FOLDER}/fifo", os.O_RDWR), 1)


def receives():
    ends = socket.socketpair()
    ends[0].recv(1)


def selects_socket():
    ends = socket.socketpair()
    select.select(ends, [], [], LONG_S)


def awaits_socket():
    asyncio.run(asyncio.sleep(LONG_S))


def polls_both():
    ends = socket.socketpair()
    select.select([ends[0], os.pipe()[0]], [], [])


def polls_crowd():
    epoll = select.epoll()
    for _ in range(70):
        epoll.register(os.pipe()[0], select.EPOLLIN)
    epoll.poll()


def gets_with_timeout():
    queue.Queue().get(timeout=LONG_S)


def locks_file():
    with open(f"{FOLDER}/lock", "w") as first, open(f"{FOLDER}/lock") as second:
        fcntl.flock(first, fcntl.LOCK_EX)
        fcntl.flock(second, fcntl.LOCK_EX)


def sleeps():
    time.sleep(LONG_S)


def waits_for_child():
    subprocess.Popen(["cat"], stdin=os.pipe()[0]).wait()


def wants_gil():
    done = threading.Event()

    def hog():
        while not done.is_set():
            ctypes.PyDLL(None).usleep(50_000)  # which keeps the GIL

    threading.Thread(target=hog, daemon=True).start()
    try:
        while True:
            pass
    finally:
        done.set()


def syncs():
    with open(sys.argv[2], "wb", buffering=0) as file:
        while True:
            os.pwrite(file.fileno(), bytes(1 << 16), 0)
            os.fsync(file.fileno())


def meets_openmp():
    openmp = ctypes.CDLL("libgomp.so.1")
    region = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(
        lambda _: openmp.omp_get_thread_num() and time.sleep(0.2)
    )
    while harness.running():
        openmp.GOMP_parallel(region, None, 2, 0)


def spins():
    while True:
        pass


def works_then_sleeps():
    while harness.running():
        until = time.thread_time() + 0.007
        while time.thread_time() < until:
            pass
        time.sleep(0.002)
        threading.Event().wait(0.006)


def trains_among_many():
    def hum():
        while harness.running():
            sum(range(3000))
            time.sleep(0.2)

    # The frames of a backward pass mark it as the training thread.
    space = {"sleeps": sleeps}
    exec(compile("def backward(): sleeps()", "/site-packages/torch/autograd/__init__.py", "exec"), space)
    trainer = threading.Thread(target=space["backward"], daemon=True)
    trainer.start()
    harness.say(f"trainer {trainer.native_id}")
    for _ in range(200):
        threading.Thread(target=hum, daemon=True).start()
    harness.wait_for("stop")


def interrupt(*_):
    raise Interrupted


if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, interrupt)
    for name in sys.argv[1].split(","):
        try:
            harness.say(f"ready for {name}")
            globals()[name]()
        except Interrupted:
            pass
