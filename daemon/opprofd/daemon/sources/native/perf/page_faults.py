"""Charging a thread's page faults to operators, where perf may not sample the kernel.

A fault begins in the job's own code, so perf may sample every so many of them. That makes each a few percent
slower, so it is done in bursts. The time that perf hides from us is shared as the recent bursts' samples are, but
only as much of it as the faults can have taken: the rest is system calls.
"""

import contextlib
import mmap
import random
import time
from collections import Counter
from functools import cache

from opprofd.common.units import MS
from opprofd.daemon.sources.native.perf.event import PERF_COUNT_SW_PAGE_FAULTS, NoRingError, Ring
from opprofd.daemon.sources.native.perf.ring_memory import RING_MEMORY
from opprofd.daemon.sources.native.sampler import SampleSink
from opprofd.daemon.sources.native.tally import Sample

_FEWEST_FAULTS_PER_SAMPLE = 100
_SHORTEST_BURST_NS = 200 * MS
_PAUSE_PER_BURST = 2.5, 3.5
_KEPT_PER_BURST = 0.75
_TRIAL_PAGES, _TRIALS = 256, 3
_SLOWER_IN_A_JOB = 2  # there the caches are cold


class PageFaults:
    def __init__(self, tid: int, timer: Ring, sink: SampleSink) -> None:
        self._tid = tid
        self._timer = timer
        self._sink = sink
        self._ring: Ring | None = None
        self._began_ns = self._next_burst_ns = self._timer_ns = 0
        # Of the recent bursts, the older ones counting for less.
        self._faults: Counter[Sample] = Counter()
        self._cpu_ns = 0

    def drain(self) -> None:
        now_ns = time.monotonic_ns()
        if self._ring is not None:
            for snapshot, _ in self._ring.drain():
                self._faults[self._sink.read(snapshot, self._tid, True)] += self._ring.config.period
            before_ns, self._timer_ns = self._timer_ns, self._timer.count()
            self._cpu_ns += self._timer_ns - before_ns
            if (burst_ns := now_ns - self._began_ns) >= _SHORTEST_BURST_NS:
                self._next_burst_ns = now_ns + round(burst_ns * random.uniform(*_PAUSE_PER_BURST))
                self.close()
        elif now_ns >= self._next_burst_ns and RING_MEMORY.has_plenty():
            with contextlib.suppress(NoRingError, OSError):
                self._begin_burst(now_ns)

    def explain(self, hidden_ns: int, used_ns: int) -> int:
        """Charges the faults' part of the time that was hidden out of `used_ns`, and returns it."""
        faults = self._faults.total()
        if not faults or not self._cpu_ns:
            return 0
        part_ns = min(hidden_ns, used_ns * faults * _longest_fault_ns() // self._cpu_ns)
        shares = {sample: part_ns * count // faults for sample, count in self._faults.items()}
        for sample, ns in shares.items():
            self._sink.tally.add_time(sample, ns)
        return sum(shares.values())

    def close(self) -> None:
        if self._ring is not None:
            RING_MEMORY.close(self._ring)
            self._ring = None

    def _begin_burst(self, now_ns: int) -> None:
        # A sample or two for each that the timer loses, and never in step with a loop's count of faults.
        faults = round(self._timer.config.period / _longest_fault_ns() * random.uniform(0.7, 1))
        period = max(faults, _FEWEST_FAULTS_PER_SAMPLE) | 1
        config = self._timer.config._replace(event=PERF_COUNT_SW_PAGE_FAULTS, period=period)
        self._ring = RING_MEMORY.open(self._tid, config, self._timer.size)
        self._began_ns, self._timer_ns = now_ns, self._timer.count()
        self._cpu_ns = int(self._cpu_ns * _KEPT_PER_BURST)
        kept = {sample: int(count * _KEPT_PER_BURST) for sample, count in self._faults.items()}
        self._faults = Counter({sample: count for sample, count in kept.items() if count > period // 4})


@cache
def _longest_fault_ns() -> int:
    """The most that we believe of a fault on this machine, giving the page back included."""
    return _SLOWER_IN_A_JOB * max(min(_trial_ns() for _ in range(_TRIALS)) // _TRIAL_PAGES, 1)


def _trial_ns() -> int:
    began_ns = time.thread_time_ns()
    with mmap.mmap(-1, _TRIAL_PAGES * mmap.PAGESIZE, mmap.MAP_PRIVATE) as pages:  # too few for a huge page
        pages[:: mmap.PAGESIZE] = bytes(_TRIAL_PAGES)
    return time.thread_time_ns() - began_ns
