"""Jobs that are hard to load an agent into. The arguments are the case and loading_cases.c, compiled."""

import ctypes
import faulthandler
import os
import signal
import sys
import threading
import time

import harness

native = ctypes.CDLL(sys.argv[2])
marks = []  # the injected texts add to it


def in_background(work):
    def repeat():
        while harness.running():
            work()
            time.sleep(0.0002)

    threading.Thread(target=repeat).start()


def run(work):
    harness.ready()
    while harness.running():
        work()
    harness.say(f"marks {len(marks)}")


def heap():
    in_background(native.churn_heap)
    run(native.churn_heap)


def pending():
    in_background(native.queue_calls)
    run(lambda: (native.queue_calls(), time.sleep(0.0005)))


def signals():
    native.count_signals()
    run(lambda: native.check_vectors(100_000))
    harness.say(f"signals {native.signals_counted()}")


def vectors():
    def work():
        assert native.check_vectors(3_000_000) == 0, "the registers or the red zone changed"

    faulthandler.enable()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
    run(work)
    assert signal.pthread_sigmask(signal.SIG_BLOCK, []) == {signal.SIGUSR2}
    assert native.has_alternate_stack()


def blocked():
    harness.ready()
    assert native.block_in(os.environ["CALL"].encode()), "the call ended early"
    harness.say("released")
    while harness.running():
        time.sleep(0.01)


def sleeper():
    run(lambda: time.sleep(0.01))


def spinner():
    signal.signal(signal.SIGUSR1, lambda *_: marks.append(1))
    harness.ready()
    while not marks:
        pass


globals()[sys.argv[1]]()
