"""One thread that perf samples: from the records in its ring to the tally."""

import time

from opprofd.analysis.classify.labels import KERNEL, is_operator
from opprofd.daemon.sources.native.perf.copy_size import CopySize
from opprofd.daemon.sources.native.perf.event import Ring
from opprofd.daemon.sources.native.perf.page_faults import PageFaults
from opprofd.daemon.sources.native.perf.ring_memory import RING_MEMORY
from opprofd.daemon.sources.native.sampler import SampleSink
from opprofd.daemon.sources.native.tally import Charge, Sample

_TOLERABLY_HIDDEN = 0.05


class PerfThread:
    def __init__(self, tid: int, ring: Ring, sink: SampleSink, copy_size: CopySize) -> None:
        self.ring = ring
        self.active_ns = time.monotonic_ns()
        self._tid = tid
        self._sink = sink
        self._copy_size = copy_size
        self._faults: PageFaults | None = None
        self._cpu_ns = self._hidden_ns = 0
        self._unseen_ns = 0
        """CPU time that no sample has come for."""

    def drain(self) -> None:
        sink, period_ns = self._sink, self.ring.config.period
        for snapshot, in_kernel in self.ring.drain():
            sample = sink.read(snapshot, self._tid, in_kernel)
            sink.tally.add(sample, period_ns)
            if not sample.charge.named:
                self._copy_size.fell_short(snapshot)
            elif not (sample.seen or sample.charge.backward) and is_operator(sample.charge.row):
                self._copy_size.missed_the_line(snapshot)
            self._unseen_ns -= period_ns
        lost = self.ring.take_lost()
        self._sink.quality.dropped += lost
        self._unseen_ns -= lost * period_ns
        if self._faults is not None:
            self._faults.drain()

    def account(self) -> int:
        """Accounts for the thread's time so far. Returns how much was in the kernel, for no known reason."""
        used_ns = self.ring.count() - self._cpu_ns
        self._cpu_ns += used_ns
        self._unseen_ns += used_ns
        if used_ns:
            self.active_ns = time.monotonic_ns()
        # A full ring reports its losses only with its next sample, and they must not pass for kernel time.
        was_full = self.ring.is_full()
        self.drain()
        if self.ring.config.with_kernel or was_full or self._unseen_ns < 0:
            return 0
        hidden_ns = self._unseen_ns - self._unseen_ns % self.ring.config.period
        self._unseen_ns -= hidden_ns
        self._hidden_ns += hidden_ns
        if self._faults is not None:
            hidden_ns -= self._faults.explain(hidden_ns, used_ns)
        elif self._hidden_ns > _TOLERABLY_HIDDEN * self._cpu_ns + self.ring.config.period:
            self._faults = PageFaults(self._tid, self.ring, self._sink)
        self._sink.tally.add_time(Sample(Charge(KERNEL), self._tid), hidden_ns)
        return hidden_ns

    def close(self) -> None:
        RING_MEMORY.close(self.ring)
        if self._faults is not None:
            self._faults.close()
