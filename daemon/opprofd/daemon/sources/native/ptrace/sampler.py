"""Sampling by ptrace, where perf is not permitted: from the helper's notes to the tally."""

import itertools
import time
from typing import ClassVar

from opprofd.analysis.window import add_duration
from opprofd.common.units import MS
from opprofd.daemon.sources.base import degraded
from opprofd.daemon.sources.native.drain import DRAIN_THREAD, Drainable, drain_interval_ns
from opprofd.daemon.sources.native.permissions import ptrace_refusal
from opprofd.daemon.sources.native.ptrace.helper import PtraceHelper
from opprofd.daemon.sources.native.ptrace.standalone.protocol import STACK_BYTES, Note
from opprofd.daemon.sources.native.sampler import SampleSink
from opprofd.daemon.sources.native.unwind.walk import Snapshot
from opprofd.daemon.targets.target import Target

_RESTART_AFTER_NS = 500 * MS
_REFUSED_SHARE = 0.25  # a few refusals are expected while the tracing agent is loaded

HELPER_ENDED = degraded("the helper process that takes snapshots was killed or stalled, and is started again")


class PtraceSampler:
    method = "ptrace"
    _keys = itertools.count(1)

    def __init__(self, target: Target, sink: SampleSink, period_ns: int) -> None:
        self.key = next(self._keys)
        self.target = target
        self.sink = sink
        self.period_ns = period_ns
        self._shared = _SharedHelper.shared()
        self._shared.join(self)

    def set_period(self, period_ns: int) -> None:
        self.period_ns = period_ns
        self._shared.order(self)

    def flush(self) -> None:
        if self._shared.error is not None:
            raise self._shared.error
        self._shared.receive()
        quality = self.sink.quality
        if quality.refused > _REFUSED_SHARE * (quality.refused + self.sink.tally.samples):
            quality.problem = ptrace_refusal(self.target.pid)

    def close(self) -> None:
        self.set_period(0)
        self._shared.leave(self)

    def take(self, note: Note, stack: bytes) -> None:
        quality = self.sink.quality
        quality.cost_ns += note.cost_ns
        quality.refused += note.errno != 0
        if note.pause_ns:
            add_duration(quality.pauses, note.pause_ns)
        if note.weight_ns:
            registers = note.bx, note.bp, note.r12, note.r13, note.r14, note.r15
            snapshot = Snapshot(note.ip, note.sp, note.bp, stack, len(stack) == STACK_BYTES, registers)
            self.sink.tally.add(self.sink.read(snapshot, note.tid, note.in_kernel), note.weight_ns)


class _SharedHelper(Drainable):
    """The one helper, kept running for as long as any process is sampled through it."""

    _current: ClassVar["_SharedHelper | None"] = None

    @classmethod
    def shared(cls) -> "_SharedHelper":
        if cls._current is None or cls._current.error is not None or not cls._current.samplers:
            cls._current = cls()
        return cls._current

    def __init__(self) -> None:
        super().__init__()
        self.samplers: dict[int, PtraceSampler] = {}
        self._helper: PtraceHelper | None = PtraceHelper()
        self._joined_ns = 0
        DRAIN_THREAD.add(self)
        DRAIN_THREAD.watch(self._helper.fd, self)

    def join(self, sampler: PtraceSampler) -> None:
        self.samplers[sampler.key] = sampler
        self._joined_ns = time.monotonic_ns()
        if self._helper is not None:
            self.due_ns = 0
            DRAIN_THREAD.wake()
        self.order(sampler)

    def order(self, sampler: PtraceSampler) -> None:
        if self._helper is not None:
            period_ns = sampler.period_ns if sampler.target.alive() else 0
            try:
                self._helper.order(sampler.key, sampler.target.pid, period_ns)
            except OSError:  # a new helper is told everything
                self._give_up_helper()

    def leave(self, sampler: PtraceSampler) -> None:
        del self.samplers[sampler.key]
        if not self.samplers:
            DRAIN_THREAD.remove(self)
            self._dismiss_helper()

    def drain(self) -> None:
        now_ns = time.monotonic_ns()
        if self._helper is None and now_ns >= self.due_ns:
            self._helper = PtraceHelper()
            DRAIN_THREAD.watch(self._helper.fd, self)
            for sampler in self.samplers.values():
                self.order(sampler)
        if self._helper is not None:
            self.due_ns = now_ns + drain_interval_ns(now_ns - self._joined_ns)
            self.receive()

    def receive(self) -> None:
        if self._helper is None:
            return
        has_ended, count = self._helper.has_ended(), len(self._helper.notes)
        if count:
            share_ns, self.cost_ns = divmod(self.cost_ns, count)
            for note, stack in self._helper.notes.take(count):
                if sampler := self.samplers.get(note.key):
                    sampler.sink.quality.cost_ns += share_ns
                    sampler.take(note, stack)
        if has_ended:
            self._give_up_helper()

    def _dismiss_helper(self) -> None:
        if self._helper is not None:
            DRAIN_THREAD.unwatch(self._helper.fd)
            self._helper.dismiss()
            self._helper = None

    def _give_up_helper(self) -> None:
        self._dismiss_helper()
        self.due_ns = time.monotonic_ns() + _RESTART_AFTER_NS
        DRAIN_THREAD.wake()
        for sampler in self.samplers.values():
            sampler.sink.quality.problem = HELPER_ENDED
