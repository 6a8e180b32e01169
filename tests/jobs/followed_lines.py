"""Follows its own lines as a window would, on any Python, and prints what it found."""

import json
import os
import signal
import sys
import threading
import time
import weakref

import numpy

from opprofd.agent.tracing import thread_entry
from opprofd.agent.tracing.frameworks.cuda import NsightGate
from opprofd.agent.tracing.lines import resizes
from opprofd.agent.tracing.lines.log import LineLog


class Batch:
    @staticmethod
    def touch():
        pass


def follow():
    def end(reason):
        reasons.append(reason)
        log.stop()

    log = LineLog(NsightGate(), "", end, reasons.append)
    log.follow()
    log.begin()
    return log


def numbers():
    yield 1  # in a generator


def lines():
    log = follow()
    next(numbers())  # in a frame that was already running
    log.stop()
    return [entry for entry in log.entries[1::2] if entry > 0]


def batch_is_released():
    log = follow()
    batch = Batch()
    reference = weakref.ref(batch)
    log.stop()
    del batch
    return reference() is None


def locals_are_left_alone():
    def loop(step, loss):
        seen = []
        for name in locals():
            seen.append(name)
        return seen

    def forward(step, loss):
        arguments = locals()
        return sorted(arguments)

    def scribble():
        value = 1
        locals()["value"] = 2
        return value

    def deleting():
        batch = Batch()
        reference = weakref.ref(batch)
        del batch
        return reference() is None

    def results():
        return [loop(1, 2), forward(1, 2), scribble(), deleting()]

    bare = results()
    log = follow()
    followed = results()
    log.stop()
    return followed == bare


def resizes_in_place():
    class Picture:
        def resize(self, size):
            return size

    follow()
    array, sizes = numpy.arange(4), []
    sizes.append(Picture().resize((1, 2)))
    followed_past_a_picture = sys.gettrace() is not None
    array.resize(len(sizes) * 8)
    sys.settrace(None)
    ended = [reasons.pop()] if reasons else []
    return [followed_past_a_picture, len(array), ended == [resizes.REASON] * (sys.version_info < (3, 12))]


def put_back():
    """The job saves our function, traces for itself, and restores ours: within the window, and after it."""
    log = follow()
    saved = sys.gettrace()
    sys.settrace(lambda *_: None)
    sys.settrace(saved)
    next(numbers())
    resumed = numbers.__code__.co_firstlineno + 1 in log.entries[1::2]
    sys.settrace(lambda *_: None)
    log.stop()
    sys.settrace(saved)
    next(numbers())
    return [resumed, sys.gettrace() is None]


def a_debugger_sees_an_old_generators_lines():
    log = follow()
    walk = os.walk(os.path.dirname(__file__))  # the standard library's lines are not followed
    next(walk)
    log.stop()
    return walk.gi_frame.f_trace_lines and walk.gi_frame.f_trace is None


def stacks_survive_raising_handlers():
    def interrupt(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, interrupt)
    log, wrong = follow(), 0
    depth = depth_of(log)
    for _ in range(200):
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.0001)
            while True:
                Batch.touch()
        except TimeoutError:
            wrong += len(log._open) != depth - 1
    log.stop()
    return wrong


def depth_of(log):
    return len(log._open)


def lost_signals():
    counted, raised = 0, []

    def count(*_):
        nonlocal counted
        counted += 1
        raised.append(1)
        signal.setitimer(signal.ITIMER_REAL, 0.0002 if len(raised) < 200 else 0)

    signal.signal(signal.SIGALRM, count)
    log = follow()
    signal.setitimer(signal.ITIMER_REAL, 0.0002)
    while len(raised) < 200:
        del log.entries[4:]
    log.stop()
    return len(raised) - counted


def visited():
    threads = []
    threading.Thread(
        target=thread_entry.ask_main_thread, args=(lambda: threads.append(threading.get_ident()),)
    ).start()
    while not threads:
        time.sleep(0.001)
    return threads == [threading.get_ident()]


def interrupted():
    threading.Timer(0.01, follow().interrupt, ["asked"]).start()
    while not reasons:
        time.sleep(0.001)
    thread = threading.Thread(target=follow)
    thread.start()
    thread.join()
    return reasons


reasons = []
checks = [lines, batch_is_released, locals_are_left_alone, put_back, a_debugger_sees_an_old_generators_lines]
checks += [resizes_in_place, stacks_survive_raising_handlers, lost_signals, visited, interrupted]
found = {check.__name__: check() for check in checks}
print(json.dumps({**found, "still_tracing": sys.gettrace() is not None}))
