"""A job that works in a thread while its main thread waits, in the way that the argument names."""

import asyncio
import ctypes
import sys
import threading
import time

import harness

TIMEOUT_S = 2
done = threading.Event()
libc = ctypes.CDLL(None)
semaphore = ctypes.create_string_buffer(32)


def work():
    time.sleep(0.2)
    harness.ready()
    while harness.running():
        time.sleep(0.01)
    done.set()
    libc.sem_post(semaphore)


def time_out():
    while True:
        began = time.monotonic()
        if done.wait(TIMEOUT_S):
            return
        assert time.monotonic() - began >= TIMEOUT_S, "the wait ended early"
        harness.say("timed out")


def in_c():
    assert libc.sem_wait(semaphore) == 0, "the wait was interrupted"


async def in_event_loop():
    """One timer an hour away, and two moments at which it runs any Python."""
    for word in ("wake", "stop"):
        await asyncio.wait_for(asyncio.get_running_loop().run_in_executor(None, harness.wait_for, word), 3600)
    done.wait()


libc.sem_init(semaphore, 0, 0)
worker = threading.Thread(target=work)
worker.start()
waits = {"join": worker.join, "long join": lambda: worker.join(3600), "event": done.wait}
if sys.argv[1] != "shutdown":
    {**waits, "timeout": time_out, "c": in_c, "asyncio": lambda: asyncio.run(in_event_loop())}[sys.argv[1]]()
    assert done.is_set(), "the wait ended early"
