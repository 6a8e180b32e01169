"""One process's sources, driven on a thread of their own so that a slow one holds up no other process."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from opprofd.analysis.steps.estimate import StepEstimator
from opprofd.analysis.window import Draft
from opprofd.common.errors import OpprofdError
from opprofd.common.units import SECOND
from opprofd.daemon.attachment.budget import Budget, Rate
from opprofd.daemon.attachment.steady_state import steady_plan
from opprofd.daemon.sources.base import Plan, Source, now_ns
from opprofd.daemon.sources.guarded import Guarded
from opprofd.daemon.targets.target import Target
from opprofd.protos.v1.common_pb2 import ROLE_TRAINER
from opprofd.protos.v1.inspect_pb2 import SOURCE_STATE_DEGRADED, SOURCE_STATE_OK
from opprofd.protos.v1.window_pb2 import Window

_BRIEF_LIFE_NS = 10 * SECOND
_WORKER_DELAY_NS = 2 * SECOND
_SAMPLERS = ("python", "native")
_RATE_REMEDY = "set --rate, or raise the daemon's --cpu-budget"
_STEADY_STATE = "a lower rate on a long run, to save CPU"
_TOO_MANY_WORKERS = OpprofdError(
    "workers start so often that some of the brief ones are left out, to fit the CPU budget", _RATE_REMEDY
)


class Recorder:
    """Its methods return at once; the work is queued on its thread."""

    def __init__(
        self, target: Target, sources: Sequence[Source], budget: Budget, rate_hz: float | None
    ) -> None:
        self.target = target
        self.rate = Rate(Plan())
        """What the daemon's budget allows."""
        self._plan = self._steady_plan = Plan()
        self._steady = False
        self._sources = [Guarded(source) for source in sources]
        self._budget = budget
        self._fixed = None if rate_hz is None else Rate(Plan(rate_hz, rate_hz))
        self._thread = ThreadPoolExecutor(1, f"pid-{target.pid}")
        self._steps = StepEstimator()
        self._start_ns: int | None = None
        self._windows = 0
        self._found_ns = now_ns()
        self._stacks_cost_ns = 0
        if not (self._fixed or self._is_trainer or budget.affords_new_worker()):
            for guarded in self._sources:
                if guarded.source.name in _SAMPLERS:
                    guarded.hold(self._found_ns + _WORKER_DELAY_NS, _TOO_MANY_WORKERS)

    def announce(self) -> None:
        """Before any of the recorders that start together, so that the first knows of the last."""
        if not self._fixed:
            self._budget.expect(self, is_trainer=self._is_trainer)

    def start(self) -> Future[None]:
        return self._thread.submit(self._start)

    def add(self, source: Source) -> None:
        self._thread.submit(self._add, source)

    def cut(self, header: Window, go_on: bool, steady: bool = False) -> Future[Window]:
        """Ends the current window. `header` gives its identity, and with `last` the recorder closes too."""
        window = self._thread.submit(self._cut, header, go_on, steady)
        if header.last:
            self._thread.shutdown(wait=False)
        return window

    @property
    def _is_trainer(self) -> bool:
        return self.target.process.role == ROLE_TRAINER

    def _start(self) -> None:
        if self._start_ns is None:
            self._choose_plan()
            self._start_ns = now_ns()
            for source in self._sources:
                source.start(self._plan)

    def _add(self, source: Source) -> None:
        self._sources.append(Guarded(source))
        if self._start_ns is not None:
            self._sources[-1].start(self._plan)

    def _cut(self, window: Window, go_on: bool, steady: bool) -> Window:
        end_ns, self._steady = now_ns(), steady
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
                if not (self._fixed or self._is_trainer) and end_ns - self._found_ns < _BRIEF_LIFE_NS:
                    self._budget.spent_on_brief_worker(self._stacks_cost_ns / SECOND)
        return window

    def _choose_plan(self) -> None:
        self.rate = self._fixed or self._budget.rate(self._is_trainer)
        self._plan = self.rate.plan.at_most(self._steady_plan) if self._steady else self.rate.plan

    def _collect(self, window: Window, go_on: bool) -> None:
        draft, allowed, used = Draft(window), self.rate, self._plan
        self._choose_plan()
        for source in self._sources:
            source.collect(draft, self._plan if go_on else None)
        self._report_cost(window, Rate(used, allowed.intervals))
        if self._is_trainer:
            self._steps.update(window)
        if not self._fixed:
            _note_lower_rates(window, allowed.plan, used)
            self._steady_plan = steady_plan(window, used, self._steps.least_rates, self._budget.trainers)

    def _report_cost(self, window: Window, used: Rate) -> None:
        self._windows += 1
        self._stacks_cost_ns += sum(
            status.cost_cpu_ns for status in window.sources if status.name in _SAMPLERS
        )
        # Loading symbols is paid once, and tracing has a budget of its own.
        skipped = {"trace", "native"} if self._windows == 1 else {"trace"}
        cost_ns = sum(status.cost_cpu_ns for status in window.sources if status.name not in skipped)
        # A window that is much shorter than its rate would have it is mostly py-spy's start.
        cores = cost_ns / max(window.duration_ns, used.intervals * SECOND)
        self._budget.spent(self, cores, is_trainer=self._is_trainer, rate=None if self._fixed else used)


def _note_lower_rates(window: Window, allowed: Plan, used: Plan) -> None:
    """The steady state is the usual course and only noted. What the budget takes is a loss."""
    for status in window.sources:
        rate_hz, full_hz = used.rate_of(status.name), Plan().rate_of(status.name)
        if rate_hz == full_hz or status.state != SOURCE_STATE_OK:
            continue
        if rate_hz == allowed.rate_of(status.name):
            note = f"the rate was lowered to {rate_hz:g} Hz to fit the CPU budget"
            status.state, status.remedy = SOURCE_STATE_DEGRADED, _RATE_REMEDY
        else:
            note = _STEADY_STATE
        status.reason = f"{status.reason}; {note}" if status.reason else note
