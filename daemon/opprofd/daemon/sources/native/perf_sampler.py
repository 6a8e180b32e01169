"""Sampling one process by perf: a ring for each thread that uses the CPU, for as long as it does."""

import contextlib
import random
import resource
import select
import time
from dataclasses import dataclass
from typing import ClassVar

from opprofd.analysis.frameworks.labels import KERNEL
from opprofd.analysis.units import MS, SECOND
from opprofd.daemon.sources.native.backward_passes import BackwardPasses
from opprofd.daemon.sources.native.mappings import touch_stack
from opprofd.daemon.sources.native.perf_event import (
    DEEP_STACK_BYTES,
    USUAL_STACK_BYTES,
    NoRingError,
    Ring,
    may_sample_kernel,
)
from opprofd.daemon.sources.native.pump import PUMP, Served
from opprofd.daemon.sources.native.sampler import Problem, Sink
from opprofd.daemon.sources.native.standalone.threads import Threads
from opprofd.daemon.sources.native.unwind import Snapshot, unwind

_MOST_RINGS = 128
SMALLEST_RING = 64 << 10
_USUAL_SMALLEST_RING = 128 << 10
_LARGEST_RING = 4 << 20
_BYTES_PER_PROCESS = 8 << 20
_RING_HOLDS_NS = 300 * MS  # enough to outlast the loading of a large library's symbols
_IDLE_NS = 5 * SECOND
_CHURN_NS = 2 * SECOND
_TOLERABLY_UNNAMED = 0.01
_TOLERABLY_HIDDEN = 0.15
_TELLING_NS = 500 * MS
_LONGEST_REST_PER_COST = 512
_PERIODS_PER_TICK = 5
_SHORTEST_TICK_NS, _LONGEST_TICK_NS = 10 * MS, 250 * MS

NO_MEMORY = Problem("too little lockable memory for perf to sample every busy thread", "raise `ulimit -l`")
TOO_MANY_THREADS = Problem("too many threads are busy for perf to sample them all")
KERNEL_HIDDEN = Problem(
    "much of the time is in the kernel, which unprivileged perf cannot charge to operators",
    "run opprofd as root, or add --force-ptrace",
)


@dataclass
class _Watched:
    ring: Ring
    passes: BackwardPasses
    cpu_ns: int = 0
    active_ns: int = 0
    unseen_ns: int = 0
    """CPU time that no sample has come for."""


class PerfSampler(Served):
    method: ClassVar[str] = "perf"
    # Lockable memory is limited by user, so when one process runs short, all make do with smaller rings.
    _ring_limit: ClassVar[int] = _LARGEST_RING
    _open: ClassVar[int] = 0

    def __init__(self, threads: Threads, sink: Sink, period_ns: int) -> None:
        """Raises OSError or NoRingError if perf is barred."""
        super().__init__()
        self._threads = threads
        self._sink = sink
        self._period_ns = period_ns
        self.with_kernel = may_sample_kernel(threads.pid)
        self._watched: dict[int, _Watched] = {}
        self._stack_bytes = USUAL_STACK_BYTES
        self._hidden_ns = 0
        self._next_touch_ns, self._touch_rest = 0, 1
        self._hangups = select.poll()
        self._churn_until_ns = time.monotonic_ns() + _CHURN_NS // 10
        if not PerfSampler._open:
            PerfSampler._ring_limit = _LARGEST_RING
        PUMP.add(self)
        try:
            self._watch(threads.pid, 1)
        except NoRingError:
            if not PerfSampler._open:  # otherwise there will be room once the others have shrunk
                self.close()
                raise
        except OSError:
            self.close()
            raise

    def set_period(self, period_ns: int) -> None:
        self._period_ns = period_ns
        for tid, watched in list(self._watched.items()):
            if watched.ring.size < self._ring_size(len(self._watched)):
                self._reopen(tid)
            else:
                self._drain(watched)
                watched.ring.set_period(self._own_period())

    def serve(self) -> None:
        ended = {fd for fd, _ in self._hangups.poll(0)}
        for tid, watched in list(self._watched.items()):
            if watched.ring.fd in ended:
                self._release(tid)
            elif watched.ring.size > PerfSampler._ring_limit or watched.ring.stack_bytes != self._stack_bytes:
                self._reopen(tid)
            else:
                self._drain(watched)
        now_ns = time.monotonic_ns()
        if ended or now_ns >= self.due_ns:
            if self._follow_threads() or ended:
                self._churn_until_ns = now_ns + _CHURN_NS
            tick_ns = self._period_ns * (1 if now_ns < self._churn_until_ns else _PERIODS_PER_TICK)
            self.due_ns = now_ns + min(max(tick_ns, _SHORTEST_TICK_NS), _LONGEST_TICK_NS)

    def flush(self) -> None:
        if self.error is not None:
            raise self.error
        now_ns = time.monotonic_ns()
        for tid, watched in list(self._watched.items()):
            if self._settle(watched):
                watched.active_ns = now_ns
            elif now_ns - watched.active_ns > _IDLE_NS:
                self._release(tid)
        if self._hidden_ns > _TOLERABLY_HIDDEN * max(self._sink.tally.total_ns, _TELLING_NS):
            self._sink.quality.problem = self._sink.quality.problem or KERNEL_HIDDEN
        self._hidden_ns = 0
        self._sink.quality.cost_ns += self.cost_ns
        self.cost_ns = 0

    def close(self) -> None:
        PUMP.remove(self)
        while self._watched:
            self._close_ring(self._watched.popitem()[1].ring)

    def _follow_threads(self) -> bool:
        """Says whether a thread has been born."""
        change = self._threads.look(self._watched, self._period_ns)
        for tid in change.gone:  # a thread that calls exec lives on under the process's id
            self._release(tid)
        busy = len(self._watched) + len(change.busy)
        for tid in change.busy:
            try:
                if len(self._watched) < _MOST_RINGS and _has_spare_descriptors(PerfSampler._open):
                    self._watch(tid, busy)
                else:
                    self._sink.quality.problem = TOO_MANY_THREADS
            except NoRingError:
                if PerfSampler._ring_limit == SMALLEST_RING:
                    self._sink.quality.problem = NO_MEMORY
                break
            except ProcessLookupError:
                pass
            except OSError as error:
                self._sink.quality.problem = Problem(f"perf cannot sample a thread: {error.strerror}")
        return bool(change.born)

    def _watch(self, tid: int, busy_threads: int) -> None:
        size = self._ring_size(busy_threads)
        while True:
            try:
                ring = Ring(tid, self._own_period(), size, self.with_kernel, self._stack_bytes)
                break
            except NoRingError:
                if size == SMALLEST_RING:
                    PerfSampler._ring_limit = max(PerfSampler._ring_limit // 2, SMALLEST_RING)
                    raise
                size //= 2
                PerfSampler._ring_limit = max(size, PerfSampler._ring_limit // 2)
        PerfSampler._open += 1
        self._watched[tid] = _Watched(
            ring, BackwardPasses(self._sink.tally.passes), active_ns=time.monotonic_ns()
        )
        self._hangups.register(ring.fd, 0)
        PUMP.watch(ring.fd, self)

    def _reopen(self, tid: int) -> None:
        self._release(tid)
        with contextlib.suppress(
            NoRingError, OSError
        ):  # the next look at the threads tries again, and reports
            self._watch(tid, len(self._watched) + 1)

    def _release(self, tid: int) -> None:
        self._settle(self._watched[tid])
        self._close_ring(self._watched.pop(tid).ring)

    def _close_ring(self, ring: Ring) -> None:
        PUMP.unwatch(ring.fd)
        self._hangups.unregister(ring.fd)
        ring.close()
        PerfSampler._open -= 1

    def _drain(self, watched: _Watched) -> None:
        ring = watched.ring
        for snapshot, in_kernel, time_ns in ring.drain():
            stack = unwind(self._sink.space, snapshot)
            watched.passes.add(stack, time_ns, ring.period_ns)
            if not self._sink.tally.add(stack, in_kernel, ring.period_ns):
                self._copy_more_next_time(snapshot)
            watched.unseen_ns -= ring.period_ns
        self._sink.quality.dropped += ring.lost
        watched.unseen_ns -= ring.lost * ring.period_ns
        ring.lost = 0

    def _copy_more_next_time(self, snapshot: Snapshot) -> None:
        tally = self._sink.tally
        if snapshot.cut:
            if tally.unnamed > 2 + _TOLERABLY_UNNAMED * tally.samples:
                self._stack_bytes = DEEP_STACK_BYTES
        elif time.monotonic_ns() >= self._next_touch_ns:
            began_ns = time.thread_time_ns()
            touch_stack(self._sink.space.proc, snapshot.sp, DEEP_STACK_BYTES)
            self._touch_rest = min(2 * self._touch_rest, _LONGEST_REST_PER_COST)
            self._next_touch_ns = time.monotonic_ns() + (time.thread_time_ns() - began_ns) * self._touch_rest

    def _settle(self, watched: _Watched) -> bool:
        """Accounts for the thread's time so far, and says whether there was any."""
        used_ns = watched.ring.cpu_ns() - watched.cpu_ns
        watched.cpu_ns += used_ns
        watched.unseen_ns += used_ns
        # A full ring reports its losses only with its next sample, and they must not pass for kernel time.
        was_full = watched.ring.is_full()
        self._drain(watched)
        if not self.with_kernel and not was_full and watched.unseen_ns > 0:
            whole_periods_ns = watched.unseen_ns - watched.unseen_ns % watched.ring.period_ns
            self._sink.tally.add_time(KERNEL, whole_periods_ns)
            watched.unseen_ns -= whole_periods_ns
            self._hidden_ns += whole_periods_ns
        return used_ns > 0

    def _own_period(self) -> int:
        """Never round, so that it cannot keep step with a loop that is."""
        return round(self._period_ns * random.uniform(0.97, 1.03))

    def _ring_size(self, busy_threads: int) -> int:
        wanted = min(
            self._stack_bytes * _RING_HOLDS_NS // self._period_ns, _BYTES_PER_PROCESS // busy_threads
        )
        return min(max(1 << (wanted - 1).bit_length(), _USUAL_SMALLEST_RING), PerfSampler._ring_limit)


def _has_spare_descriptors(rings: int) -> bool:
    """A ring takes two, and half of all are left to the rest of the daemon."""
    return 4 * rings < resource.getrlimit(resource.RLIMIT_NOFILE)[0]
