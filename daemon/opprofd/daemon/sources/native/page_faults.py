"""Charging a thread's page faults to operators, where perf may not sample the kernel.

A fault begins in the job's own code, so perf may sample every so many of them. The time that it hides from us is
shared among those samples, but only as much of it as the faults can have taken: the rest is system calls.
"""

import mmap
import random
import time
from collections import Counter
from functools import cache

from opprofd.daemon.sources.native.perf_event import PERF_COUNT_SW_PAGE_FAULTS, Ring
from opprofd.daemon.sources.native.ring_memory import RING_MEMORY
from opprofd.daemon.sources.native.sampler import Sink
from opprofd.daemon.sources.native.unwind import Stack, unwind

_FEWEST_FAULTS_PER_SAMPLE = 100
_TRIAL_PAGES, _TRIALS = 256, 3
_DEARER_IN_A_JOB = 2  # there the caches are cold


class PageFaults:
    def __init__(self, tid: int, timer: Ring, sink: Sink) -> None:
        """Raises NoRingError or OSError."""
        self._sink = sink
        # About one sample for each that the timer loses, and never in step with a loop's count of faults.
        faults = round(timer.setup.period / _longest_fault_ns() * random.uniform(0.7, 1))
        period = max(faults, _FEWEST_FAULTS_PER_SAMPLE) | 1
        setup = timer.setup._replace(event=PERF_COUNT_SW_PAGE_FAULTS, period=period)
        self._ring = RING_MEMORY.open(tid, setup, timer.size)
        self._stacks: Counter[Stack] = Counter()
        self._count = 0

    def drain(self) -> None:
        self._stacks.update(unwind(self._sink.space, snapshot) for snapshot, _, _ in self._ring.drain())

    def explain(self, hidden_ns: int) -> int:
        """Charges the faults' part of the time that was hidden since the last call, and returns it."""
        samples = self._stacks.total()
        if not samples or not hidden_ns:
            return 0
        before, self._count = self._count, self._ring.count()
        weight_ns = min(hidden_ns, (self._count - before) * _longest_fault_ns()) // samples
        for stack in self._stacks.elements():
            self._sink.tally.add(stack, True, weight_ns)
        self._stacks.clear()
        return weight_ns * samples

    def close(self) -> None:
        RING_MEMORY.close(self._ring)


@cache
def _longest_fault_ns() -> int:
    """The most that we believe of a fault on this machine, giving the page back included."""
    return _DEARER_IN_A_JOB * max(min(_trial_ns() for _ in range(_TRIALS)) // _TRIAL_PAGES, 1)


def _trial_ns() -> int:
    began_ns = time.thread_time_ns()
    with mmap.mmap(-1, _TRIAL_PAGES * mmap.PAGESIZE, mmap.MAP_PRIVATE) as pages:  # too few for a huge page
        pages[:: mmap.PAGESIZE] = bytes(_TRIAL_PAGES)
    return time.thread_time_ns() - began_ns
