"""Follows its own lines as a window would, on any Python, and prints what it found."""

import json
import signal
import sys
import threading
import time
import weakref

from opprofd.agent.tracing import visits
from opprofd.agent.tracing.lines import LineLog


class Batch:
    pass


def follow():
    def end(reason):
        reasons.append(reason)
        log.stop()

    log = LineLog(lambda code: None, end, reasons.append)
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
        target=visits.ask_main_thread, args=(lambda: threads.append(threading.get_ident()),)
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
found = {check.__name__: check() for check in (lines, batch_is_released, lost_signals, visited, interrupted)}
print(json.dumps({**found, "still_tracing": sys.gettrace() is not None}))
