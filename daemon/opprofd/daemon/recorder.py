"""One process's sources, driven on a thread of their own so that a slow one holds up no other process."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from opprofd.analysis.errors import OpprofdError
from opprofd.analysis.step_estimate import StepEstimator
from opprofd.analysis.units import SECOND
from opprofd.analysis.windows import Draft
from opprofd.daemon.budget import Budget, Pace
from opprofd.daemon.sources.base import Plan, Source, now_ns
from opprofd.daemon.targets.target import Target
from opprofd.protos.v1.common_pb2 import ROLE_TRAINER
from opprofd.protos.v1.inspect_pb2 import SOURCE_STATE_DEGRADED, SOURCE_STATE_OFF, SOURCE_STATE_OK
from opprofd.protos.v1.window_pb2 import Window

log = logging.getLogger(__name__)

_BRIEF_LIFE_NS = 10 * SECOND
_PROBATION_NS = 2 * SECOND
_RATE_REMEDY = "set --rate, or raise the daemon's --cpu-budget"
_TOO_MANY_WORKERS = OpprofdError(
    "workers start so often that some of the brief ones are left out, to fit the CPU budget", _RATE_REMEDY
)


class _Guarded:
    """A source whose failures stay its own."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._running = False
        self._failure: OpprofdError | None = None
        self._cpu_ns = 0
        self.held_until_ns = 0

    def start(self, plan: Plan) -> None:
        if now_ns() < self.held_until_ns:
            self._failure = _TOO_MANY_WORKERS
        elif not self._running:
            self._running = self._attempt(partial(self.source.start, plan))

    def collect(self, draft: Draft, following: Plan | None) -> None:
        statuses = draft.window.sources
        earlier = len(statuses)
        if self._running:
            self._running = (
                self._attempt(partial(self.source.collect, draft, following)) and following is not None
            )
        if self._failure is not None:
            del statuses[earlier:]
            self.source.add_status(draft, SOURCE_STATE_OFF, self._failure.cause, self._failure.remedy)
        if len(statuses) > earlier:
            statuses[-1].cost_cpu_ns += self._cpu_ns
        self._cpu_ns, self._failure = 0, None
        if following is not None:
            self.start(following)

    def close(self) -> None:
        self._attempt(self.source.close)

    def _attempt(self, action: Callable[[], None]) -> bool:
        began_ns = time.thread_time_ns()
        try:
            action()
            return True
        except OpprofdError as error:
            self._failure = error
        except Exception as error:
            log.exception("the %s source failed", self.source.name)
            self._failure = OpprofdError(
                f"internal error: {type(error).__name__}", "please report it with the log"
            )
        finally:
            self._cpu_ns += time.thread_time_ns() - began_ns
        return False


class Recorder:
    """Its methods return at once; the work is queued on its thread."""

    def __init__(
        self, target: Target, sources: Sequence[Source], budget: Budget, rate_hz: float | None
    ) -> None:
        self.target = target
        self.pace = Pace(Plan(), 1, 1)
        self._sources = [_Guarded(source) for source in sources]
        self._budget = budget
        self._fixed = None if rate_hz is None else Pace(Plan(rate_hz, rate_hz), 1, 1)
        self._thread = ThreadPoolExecutor(1, f"pid-{target.pid}")
        self._steps = StepEstimator()
        self._start_ns: int | None = None
        self._windows = 0
        self._found_ns = now_ns()
        self._stacks_cost_ns = 0
        if not (self._fixed or self._is_trainer or budget.affords_new_worker()):
            for guarded in self._sources:
                if guarded.source.name == "python":
                    guarded.held_until_ns = self._found_ns + _PROBATION_NS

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
    def _is_trainer(self) -> bool:
        return self.target.process.role == ROLE_TRAINER

    def _start(self) -> None:
        if self._start_ns is None:
            self.pace = self._fixed or self._budget.pace(self._is_trainer)
            self._start_ns = now_ns()
            for source in self._sources:
                source.start(self.pace.plan)

    def _add(self, source: Source) -> None:
        self._sources.append(_Guarded(source))
        if self._start_ns is not None:
            self._sources[-1].start(self.pace.plan)

    def _cut(self, window: Window, go_on: bool) -> Window:
        end_ns = now_ns()
        window.process.CopyFrom(self.target.process)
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

    def _collect(self, window: Window, go_on: bool) -> None:
        draft, used = Draft(window), self.pace
        self.pace = self._fixed or self._budget.pace(self._is_trainer)
        for source in self._sources:
            source.collect(draft, self.pace.plan if go_on else None)
        if used.scale < 1:
            self._note_lower_rate(window, used)
        self._report_cost(window, used)
        if self._is_trainer:
            self._steps.update(window)

    def _report_cost(self, window: Window, used: Pace) -> None:
        self._windows += 1
        self._stacks_cost_ns += sum(
            status.cost_cpu_ns for status in window.sources if status.name == "python"
        )
        # Loading symbols is paid once, and tracing has a budget of its own.
        skipped = {"trace", "native"} if self._windows == 1 else {"trace"}
        cost_ns = sum(status.cost_cpu_ns for status in window.sources if status.name not in skipped)
        cores = cost_ns / max(window.duration_ns, SECOND)  # a short window is mostly py-spy's start
        self._budget.spent(self, cores, is_trainer=self._is_trainer, pace=None if self._fixed else used)

    def _note_lower_rate(self, window: Window, used: Pace) -> None:
        rates = {"python": used.plan.python_hz, "native": used.plan.native_hz}
        for status in window.sources:
            if status.name in rates and status.state == SOURCE_STATE_OK:
                lowered = f"the rate was lowered to {rates[status.name]:g} Hz to fit the CPU budget"
                status.state = SOURCE_STATE_DEGRADED
                status.reason = f"{status.reason}; {lowered}" if status.reason else lowered
                status.remedy = _RATE_REMEDY
