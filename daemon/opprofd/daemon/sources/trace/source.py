"""One process's traced windows and counted steps."""

import logging
import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from opprofd.analysis.window import JOB_ENDED, Draft
from opprofd.common.errors import OpprofdError
from opprofd.common.text import printable
from opprofd.daemon.sources.base import Plan, Source, now_ns
from opprofd.daemon.sources.trace import messages
from opprofd.daemon.sources.trace.connection import AgentConnection
from opprofd.daemon.sources.trace.costs import Costs
from opprofd.daemon.sources.trace.groups import process_group
from opprofd.daemon.sources.trace.health import TraceHealth
from opprofd.daemon.sources.trace.inject.link import close_all
from opprofd.daemon.sources.trace.pacing import Pacing
from opprofd.daemon.sources.trace.parsing import Parsed, Parser
from opprofd.daemon.sources.trace.pending import NORMAL_ENDS, PendingResults, lacks_kernels
from opprofd.daemon.targets.target import Target
from opprofd.protos.v1.common_pb2 import ROLE_TRAINER
from opprofd.protos.v1.window_pb2 import Window

log = logging.getLogger(__name__)

_ANSWER_TIMEOUT_S = 3
_EXPORT_TIMEOUT_S = 10
_PARSE_TIMEOUT_S = 28


@dataclass(frozen=True)
class TracerState:
    """What the sources of one job have in common. `changed` guards all their state, and the pacing."""

    changed: threading.Condition
    watch: messages.Watch
    pacing: Pacing
    parser: Parser
    store_events: Callable[[str, bytes], None]
    counts_only: bool = False
    scheduled: bool = False


class TraceSource(Source):
    name = "trace"

    def __init__(self, target: Target, shared: TracerState) -> None:
        self.target = target
        self.running = False
        self.closed = False
        self.asked_before = False
        """Whether it has had its first automatic window, or its schedule."""
        self.requests: dict[int, int] = {}
        """When each unanswered request was due."""
        self.heard = False
        """Whether the agent has confirmed the latest request."""
        self._shared = shared
        self._connection: AgentConnection | None = None
        self._pending = PendingResults()
        self._health = TraceHealth()
        self._costs = Costs()
        self._groups: list[messages.Group] = []
        self._watching = False
        self._opened_ns: int | None = None
        self._parsing = 0
        self._counted_cpu_ns = self._counted_drops = 0
        self._started_ns = 0

    @property
    def loading(self) -> bool:
        return self.running and self._connection is not None and self._connection.loading

    @property
    def undecided(self) -> bool:
        """Whether it is still to be seen if the agent can be loaded."""
        return self._is_trainer and not self.closed and (self._connection is None or self._connection.loading)

    @property
    def failure(self) -> OpprofdError | None:
        return None if self.closed or self._connection is None else self._connection.failure

    @property
    def ready(self) -> bool:
        return self.running and self._watching and self._is_trainer and not self._health.gave_up

    @property
    def in_flight(self) -> bool:
        return self._opened_ns is not None or self._parsing > 0

    @property
    def _is_trainer(self) -> bool:
        return self.target.process.role == ROLE_TRAINER

    def start(self, plan: Plan) -> None:
        with self._shared.changed:
            self.running, self._started_ns = True, now_ns()
            self.follow_role()
            self._link_changed()

    def follow_role(self) -> None:
        if self.running and self._connection is None and self._is_trainer:
            self._connection = AgentConnection(self.target, self.receive, self._link_changed)
            self._connection.open()

    def ask(self, command: messages.Trace, due_ns: int) -> None:
        if self._connection is not None and self._connection.send(command):
            self.requests[command.request], self.heard = due_ns, False

    def collect(self, draft: Draft, following: Plan | None) -> None:
        with self._shared.changed:
            if following is None:
                self._pause()
            pending, self._pending = self._pending, PendingResults()
            if self._connection is not None and (self._is_trainer or pending.captures):
                pending.write(draft)
                draft.window.group_series.extend(map(process_group, self._groups))
                self._write_status(draft, pending, self._connection, pausing=following is None)
            if following is None:
                self.asked_before &= not self.requests
                self.requests.clear()

    def close(self) -> None:
        with self._shared.changed:
            self.running, self.closed = False, True
        if self._connection is not None:
            self._connection.close()

    def _pause(self) -> None:
        self.running = False
        changed, connection = self._shared.changed, self._connection
        if connection is not None and self._watching:
            connection.send(messages.Pause())
            changed.wait_for(lambda: not self._watching, _ANSWER_TIMEOUT_S)
            changed.wait_for(lambda: self._opened_ns is None, _EXPORT_TIMEOUT_S)
        self._watching = False
        if not changed.wait_for(lambda: not self._parsing, _PARSE_TIMEOUT_S):
            self._fail("profiling ended before a trace had been read", "trace fewer steps")
        elif self._opened_ns is not None:
            self._fail("profiling ended while the traced thread was blocked", "see `opprofd dump PID`")

    def _write_status(
        self, draft: Draft, pending: PendingResults, connection: AgentConnection, pausing: bool
    ) -> None:
        drops, self._counted_drops = connection.dropped - self._counted_drops, connection.dropped
        due_ns = [] if self.in_flight else list(self.requests.values())
        if self._shared.counts_only and self._health.waiting_for:
            due_ns.append(self._started_ns)
        health = self._health.judge(pending, connection, drops, due_ns, pausing, not self.target.alive())
        status = self.add_status(draft, health)
        status.method = connection.method
        status.expected, status.samples = pending.opened, len(pending.captures)
        status.failed, status.dropped = pending.failed, pending.figures.dropped + drops
        spent_ns, self._counted_cpu_ns = connection.cpu_ns - self._counted_cpu_ns, connection.cpu_ns
        status.cost_cpu_ns = pending.cpu_ns + spent_ns

    def _link_changed(self) -> None:
        with self._shared.changed:
            connection = self._connection
            if connection is not None and connection.link is None:
                if self._opened_ns is not None:
                    self._health.lost_at_end = connection.failure is None
                    ended = JOB_ENDED if connection.failure is None else "the agent went away"
                    self._fail(f"{ended} during a traced window, before it could save the trace")
                self._watching, self._opened_ns, self._groups = False, None, []
                if connection.failure is not None:
                    self.asked_before &= not self.requests
                    self.requests.clear()
            elif connection is not None and self.running and not self._watching:
                self._watching = connection.send(self._shared.watch)
            self._shared.changed.notify_all()

    def receive(self, report: messages.Report, descriptors: list[int]) -> None:
        if not isinstance(report, messages.Capture):
            close_all(descriptors)
        with self._shared.changed:
            if isinstance(report, messages.Steps):
                self._add_steps(report)
                return
            if isinstance(report, messages.Recompiled):
                self._pending.figures.add_recompilation(report)
            elif isinstance(report, messages.Memory):
                self._pending.figures.add_memory(report)
            elif isinstance(report, messages.Waiting):
                self._health.waiting_for, self.heard = report.what, True
            elif isinstance(report, messages.Groups):
                self._groups = report.rows
            elif isinstance(report, messages.Opened):
                self._opened_ns = now_ns()
                self._pending.opened += 1
                self._costs.window_opened()
            elif isinstance(report, messages.Paused):
                self._watching &= self.running and not self._health.gave_up
            elif isinstance(report, messages.Capture):
                self._captured(report, descriptors)
            else:
                self._lost(report)
            self._shared.changed.notify_all()

    def _add_steps(self, report: messages.Steps) -> None:
        self._pending.add_steps(report)
        self._costs.add_counting(report)
        if self._health.idle_since_ns is not None and not self.requests:
            # Work has begun, so do not wait for a retry.
            self._health.idle_since_ns, self.asked_before = None, self._shared.scheduled
        for _, duration_ns, _, traced in report.rows:
            self._costs.add_step(duration_ns, traced)
            if slowdown := self._costs.lasting_slowdown():
                cause = (
                    f"steps have been {slowdown:.0%} slower since CUPTI was first used, and it stays loaded"
                )
                self._pending.problem = (cause, "if nothing else has changed, only a restart unloads it")

    def _lost(self, report: messages.Abandoned | messages.Failed) -> None:
        if report.request:
            self._opened_ns = None
        if isinstance(report, messages.Failed):
            self.requests.pop(report.request, None)
            self._fail(printable(report.cause), printable(report.remedy))
        elif report.reason:
            self.requests.pop(report.request, None)
            self._health.ended_in_window = report.reason == JOB_ENDED
            self._came_to_nothing("a window gave no trace", report.reason)

    def _came_to_nothing(self, cause: str, cut_by: str) -> None:
        if cut_by in NORMAL_ENDS and self._health.answers:  # it had barely begun, and there were others
            self._shared.pacing.failed(now_ns())
        else:
            self._fail(f"{cause}: {printable(cut_by)}" if cut_by else cause)

    def _fail(self, cause: str, remedy: str = "") -> None:
        self._health.answers += 1
        self._pending.failed += 1
        self._pending.problem = (cause, remedy)
        self._shared.pacing.failed(now_ns())

    def _captured(self, capture: messages.Capture, descriptors: list[int]) -> None:
        times = self._opened_ns or now_ns(), now_ns()
        self._opened_ns = None
        self.requests.pop(capture.request, None)
        self._health.ended_in_window = capture.partial_reason == JOB_ENDED
        if capture.gpu:
            self._costs.cupti_used()
        if self._shared.watch.nsight:
            close_all(descriptors)
            window = Window()
            window.traced.captures, window.traced.duration_ns = 1, capture.duration_ns
            self._keep(window, capture, times, 0)
            return
        try:
            self._shared.parser.submit(descriptors, partial(self._parsed, capture, times))
            self._parsing += 1
        except OpprofdError as error:
            self._fail(error.cause, error.remedy)

    def _parsed(self, capture: messages.Capture, times: tuple[int, int], parsed: Parsed) -> None:
        window = Window.FromString(parsed.window)
        traced = window.traced
        has_work = bool(traced.operators or traced.kernels or traced.collectives)
        if has_work:
            traced.capture_series[0].id = uuid.uuid4().hex
            try:
                self._shared.store_events(traced.capture_series[0].id, parsed.events)
            except Exception:
                log.exception("the events of a traced window were not stored")
        with self._shared.changed:
            self._parsing -= 1
            self._pending.cpu_ns += parsed.cpu_ns
            cost_ns = self._costs.of(capture) + parsed.cpu_ns * has_work
            self._shared.pacing.charge(times[1], cost_ns, self._costs.counting_share)
            if has_work:
                self._keep(window, capture, times, parsed.cpu_ns)
            elif parsed.cause:
                self._fail(parsed.cause, parsed.remedy)
            elif capture.timed:  # the job is starting, or waits for work
                self._health.idle_since_ns = self._health.idle_since_ns or now_ns()
                self._shared.pacing.failed(now_ns())
            else:
                self._came_to_nothing("a window held no operators", capture.partial_reason)
            self._shared.changed.notify_all()

    def _keep(self, window: Window, capture: messages.Capture, times: tuple[int, int], parse_ns: int) -> None:
        pending, traced = self._pending, window.traced
        traced.steps = len(capture.step_durations_ns)
        traced.stall_ns, traced.cost_ns = capture.stall_ns, self._costs.of(capture)
        self._costs.add_gpu_time(traced.gpu_time)
        self._health.answers += 1
        self._health.idle_since_ns = None
        pending.add_capture(window, capture)
        if lacks_kernels(traced):
            self._health.windows_without_kernels += 1
        elif not self._health.gave_up:
            self._health.windows_without_kernels = 0
        if self._health.gave_up and self._shared.scheduled and self._connection is not None:
            self._connection.send(messages.Pause())  # the agent keeps a schedule by itself
        if capture.partial_reason and not traced.steps:
            self._shared.pacing.failed(now_ns())
        else:  # reading the trace takes a core from the job's machine, so it counts too
            self._shared.pacing.traced(*times, traced.cost_ns + parse_ns)
