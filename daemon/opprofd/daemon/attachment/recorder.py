"""One process's sources, driven on a thread of their own so that a slow one holds up no other process."""

import math
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from opprofd.analysis.window import Draft
from opprofd.common.errors import OpprofdError
from opprofd.common.units import SECOND
from opprofd.daemon.attachment.budget import LEVELS, Budget, Rate
from opprofd.daemon.attachment.schedule import INTERVAL_NS
from opprofd.daemon.sources.base import Plan, Source, now_ns
from opprofd.daemon.sources.guarded import Guarded
from opprofd.daemon.targets.target import Target
from opprofd.protos.v1.common_pb2 import ROLE_TRAINER
from opprofd.protos.v1.inspect_pb2 import SOURCE_STATE_DEGRADED, SOURCE_STATE_OFF
from opprofd.protos.v1.window_pb2 import Window

_SAMPLERS = ("python", "native")
_RATE_REMEDY = "set --rate, or raise the daemon's --cpu-budget"
_STARTED_LATE = OpprofdError("new workers are left out at first, to fit the CPU budget", _RATE_REMEDY)


class Recorder:
    """Its methods return at once; the work is queued on its thread."""

    def __init__(
        self, target: Target, sources: Sequence[Source], budget: Budget, rate_hz: float | None
    ) -> None:
        self.target = target
        self._rate = Rate()
        self._held_until_ns = 0
        self._sources = [Guarded(source) for source in sources]
        self._budget = budget
        self._fixed = None if rate_hz is None else Plan(rate_hz, rate_hz)
        self._thread = ThreadPoolExecutor(1, f"pid-{target.pid}")
        self._start_ns: int | None = None
        self._windows = 0

    def intervals(self, interval_ns: int) -> int:
        """How many intervals of that length its current window is to last."""
        is_held = (self._start_ns or 0) < self._held_until_ns
        return 1 if is_held else math.ceil(self._rate.window_s * SECOND / interval_ns)

    def announce(self) -> None:
        """Before any of the recorders that start together, so that the first knows of the last."""
        if not self._fixed:
            self._budget.expect(self, is_trainer=self.is_trainer)

    def start(self) -> Future[None]:
        return self._thread.submit(self._start)

    def add(self, source: Source) -> None:
        self._thread.submit(self._add, source)

    def cut(self, header: Window, go_on: bool) -> Future[Window]:
        """Ends the current window. `header` gives its identity, and with `last` the recorder closes too."""
        window = self._thread.submit(self._cut, header, go_on)
        if header.last:
            self._thread.shutdown(wait=False)
        return window

    @property
    def is_trainer(self) -> bool:
        return self.target.process.role == ROLE_TRAINER

    @property
    def _plan(self) -> Plan:
        return self._fixed or self._rate.plan

    def _start(self) -> None:
        if self._start_ns is None:
            self._choose_rate()
            self._start_ns = now_ns()
            for guarded in self._sources:
                if self._rate.starts_late and not self._windows and guarded.source.name in _SAMPLERS:
                    self._held_until_ns = self._start_ns + INTERVAL_NS
                    guarded.hold(self._held_until_ns, _STARTED_LATE)
                guarded.start(self._plan)

    def _add(self, source: Source) -> None:
        self._sources.append(Guarded(source))
        if self._start_ns is not None:
            self._sources[-1].start(self._plan)

    def _cut(self, window: Window, go_on: bool) -> Window:
        end_ns = now_ns()
        window.process.CopyFrom(self.target.process)
        window.ended = window.last and not self.target.alive()
        window.start_unix_ns = self._start_ns or end_ns
        window.duration_ns = end_ns - window.start_unix_ns
        try:
            if self._start_ns is not None:
                self._collect(window, go_on)
        finally:
            self._start_ns = end_ns if go_on else None
            if not go_on:
                self._budget.forget(self)
            if window.last:
                for source in self._sources:
                    source.close()
        return window

    def _choose_rate(self) -> None:
        if not self._fixed:
            self._rate = self._budget.rate(self.is_trainer)

    def _collect(self, window: Window, go_on: bool) -> None:
        draft, used = Draft(window), self._rate
        self._choose_rate()
        for source in self._sources:
            source.collect(draft, self._plan if go_on else None)
        self._report_cost(window, used)
        if used not in LEVELS[0]:
            _note_lower_rates(window, used.plan, self.is_trainer)

    def _report_cost(self, window: Window, used: Rate) -> None:
        self._windows += 1
        skipped = {"trace"}  # it has a budget of its own
        if self._windows == 1:
            start_ns = sum(status.cost_cpu_ns for status in window.sources if status.name in _SAMPLERS)
            self._budget.spent_on_start(start_ns / SECOND)
            skipped.add("native")  # nearly all of it is the loading of symbols
        cost_ns = sum(status.cost_cpu_ns for status in window.sources if status.name not in skipped)
        # A window that is much shorter than its rate would have it is mostly py-spy's start.
        span_ns = max(window.duration_ns, used.window_s * SECOND)
        rate = None if self._fixed else used
        self._budget.spent(self, cost_ns / span_ns, span_ns / SECOND, is_trainer=self.is_trainer, rate=rate)


def _note_lower_rates(window: Window, used: Plan, is_trainer: bool) -> None:
    """Workers' samples are read together, so a lower rate for each of many is no loss to warn of."""
    for status in window.sources:
        rate_hz = used.rate_of(status.name)
        if rate_hz is None or status.state == SOURCE_STATE_OFF:
            continue
        note = f"the rate was lowered to {rate_hz:g} Hz to fit the CPU budget"
        status.reason = f"{status.reason}; {note}" if status.reason else note
        if is_trainer:
            status.state, status.remedy = SOURCE_STATE_DEGRADED, status.remedy or _RATE_REMEDY
