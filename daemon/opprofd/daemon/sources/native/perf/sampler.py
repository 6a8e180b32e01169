"""Sampling one process by perf: a ring for each thread that uses the CPU, for as long as it does."""

import contextlib
import random
import select
import time

from opprofd.common.units import MS, SECOND
from opprofd.daemon.sources.base import degraded, ok
from opprofd.daemon.sources.native.drain import (
    DRAIN_THREAD,
    LONGEST_DRAIN_INTERVAL_NS,
    SHORTEST_DRAIN_INTERVAL_NS,
    Drainable,
    drain_interval_ns,
)
from opprofd.daemon.sources.native.perf.copy_size import CopySize
from opprofd.daemon.sources.native.perf.event import (
    EventConfig,
    NoRingError,
    may_sample_kernel,
)
from opprofd.daemon.sources.native.perf.ring_memory import RING_MEMORY
from opprofd.daemon.sources.native.perf.thread import PerfThread
from opprofd.daemon.sources.native.ptrace.standalone.threads import Threads
from opprofd.daemon.sources.native.sampler import SampleSink

_MOST_RINGS = 128
_IDLE_NS = 5 * SECOND
_TOLERABLY_HIDDEN, _TOLERABLY_HIDDEN_OF_WALL = 0.15, 0.03
_SIGNIFICANT_NS = 500 * MS
_SCANS_PER_QUIET_PERIOD = (
    64  # a thread that comes at any interval is found within this fraction of the interval
)
_QUIET_AFTER_A_MISS_NS = 3 * SECOND

NO_MEMORY = degraded("too little lockable memory for perf to sample every busy thread", "raise `ulimit -l`")
TOO_MANY_THREADS = degraded("too many threads are busy for perf to sample them all")
# Only a note: the time has a row of its own, and every job's imports have much of it.
KERNEL_HIDDEN = ok(
    "system calls are shown as (kernel), since unprivileged perf cannot charge them to operators",
    "run opprofd as root, or add --force-ptrace",
)


def hides_much(hidden_ns: int, cpu_ns: int, wall_ns: int) -> bool:
    """A process that mostly waits spends much of its little CPU time in the kernel, which says nothing of a step."""
    return hidden_ns > max(_TOLERABLY_HIDDEN * cpu_ns, _TOLERABLY_HIDDEN_OF_WALL * wall_ns)


class PerfSampler(Drainable):
    method = "perf"

    def __init__(self, threads: Threads, sink: SampleSink, period_ns: int) -> None:
        """Raises OSError or NoRingError if perf is not permitted."""
        super().__init__()
        self._threads = threads
        self._sink = sink
        self._period_ns = period_ns
        self._with_kernel = may_sample_kernel(threads.pid)
        self._watched: dict[int, PerfThread] = {}
        self._copy_size = CopySize(sink)
        self._hidden_ns = self._total_ns = 0
        self._hides_much = False
        self._hangups = select.poll()
        self._began_ns = self._judged_ns = time.monotonic_ns()
        self._quiet_since_ns = self._began_ns - _SCANS_PER_QUIET_PERIOD * LONGEST_DRAIN_INTERVAL_NS
        self._may_scan_ns = 0
        RING_MEMORY.forget_old_shortage()
        DRAIN_THREAD.add(self)
        try:
            self._watch(threads.pid, 1)
        except NoRingError:
            if not RING_MEMORY.rings:  # otherwise there will be room once the others have shrunk
                self.close()
                raise
        except OSError:
            self.close()
            raise

    def set_period(self, period_ns: int) -> None:
        self._period_ns = period_ns
        for tid, thread in list(self._watched.items()):
            config = self._config()
            if thread.ring.size < RING_MEMORY.size_for(config, len(self._watched)):
                self._reopen(tid)
            else:
                thread.drain()
                thread.ring.set_period(config.period)

    def drain(self) -> None:
        ended = {fd for fd, _ in self._hangups.poll(0)}
        for tid, thread in list(self._watched.items()):
            ring = thread.ring
            if ring.fd in ended:
                self._release(tid)
                continue
            thread.drain()
            if ring.size > RING_MEMORY.largest or ring.config.stack_bytes != self._copy_size.stack_bytes:
                self._reopen(tid)
        now_ns = time.monotonic_ns()
        if ended or now_ns >= self._may_scan_ns:
            if self._follow_threads() or ended:
                self._quiet_since_ns = now_ns
            wait_ns = self._until_next_scan_ns(now_ns)
            # Where a ring wakes us a little early, that is used for the scan too.
            self._may_scan_ns, self.due_ns = now_ns + wait_ns // 2, now_ns + wait_ns

    def flush(self) -> None:
        if self.error is not None:
            raise self.error
        now_ns = time.monotonic_ns()
        for tid, thread in list(self._watched.items()):
            self._hidden_ns += thread.account()
            if now_ns - thread.active_ns > _IDLE_NS:
                self._release(tid)
        self._total_ns += self._sink.tally.total_ns
        if self._total_ns >= _SIGNIFICANT_NS:
            self._hides_much = hides_much(self._hidden_ns, self._total_ns, now_ns - self._judged_ns)
            self._hidden_ns, self._total_ns, self._judged_ns = 0, 0, now_ns
        if self._hides_much:
            self._sink.quality.note = KERNEL_HIDDEN
        self._sink.quality.cost_ns += self.cost_ns
        self.cost_ns = 0

    def close(self) -> None:
        DRAIN_THREAD.remove(self)
        for tid in list(self._watched):
            self._close_ring(tid)

    def _until_next_scan_ns(self, now_ns: int) -> int:
        """New threads are looked for the more rarely, the longer it has been since the last one."""
        quiet_ns = min(
            now_ns - self._quiet_since_ns, now_ns - self._sink.missed_at_ns + _QUIET_AFTER_A_MISS_NS
        )
        for_threads_ns = max(quiet_ns // _SCANS_PER_QUIET_PERIOD, self._period_ns, SHORTEST_DRAIN_INTERVAL_NS)
        return min(for_threads_ns, drain_interval_ns(now_ns - self._began_ns))

    def _follow_threads(self) -> bool:
        """Says whether a thread has started, or is still waiting for a ring."""
        change = self._threads.scan(self._watched, self._period_ns)
        for tid in change.gone:  # a thread that calls exec lives on under the process's id
            self._release(tid)
        busy = len(self._watched) + len(change.busy)
        for tid in change.busy:
            try:
                if len(self._watched) < _MOST_RINGS and RING_MEMORY.has_spare_descriptors():
                    self._watch(tid, busy)
                else:
                    self._sink.quality.problem = TOO_MANY_THREADS
            except NoRingError:
                if RING_MEMORY.is_shrinking():
                    return True
                self._sink.quality.problem = NO_MEMORY
                break
            except ProcessLookupError:
                pass
            except OSError as error:
                self._sink.quality.problem = degraded(f"perf cannot sample a thread: {error.strerror}")
        return bool(change.new)

    def _config(self) -> EventConfig:
        period_ns = round(self._period_ns * random.uniform(0.97, 1.03))  # never in step with a round loop
        return EventConfig(period_ns, self._with_kernel, self._copy_size.stack_bytes)

    def _watch(self, tid: int, busy_threads: int) -> None:
        config = self._config()
        ring = RING_MEMORY.open(tid, config, RING_MEMORY.size_for(config, busy_threads))
        self._watched[tid] = PerfThread(tid, ring, self._sink, self._copy_size)
        self._hangups.register(ring.fd, 0)
        DRAIN_THREAD.watch(ring.fd, self)

    def _reopen(self, tid: int) -> None:
        self._release(tid)
        with contextlib.suppress(NoRingError, OSError):  # the next scan tries again, and reports
            self._watch(tid, len(self._watched) + 1)

    def _release(self, tid: int) -> None:
        self._hidden_ns += self._watched[tid].account()
        self._close_ring(tid)

    def _close_ring(self, tid: int) -> None:
        thread = self._watched.pop(tid)
        DRAIN_THREAD.unwatch(thread.ring.fd)
        self._hangups.unregister(thread.ring.fd)
        thread.close()
