"""Tracing one job: asks all its trainers for their windows together."""

import itertools
import threading
import time
from collections.abc import Callable

from opprofd.common.errors import OpprofdError
from opprofd.common.units import MS, SECOND
from opprofd.daemon.sources.base import Source, now_ns
from opprofd.daemon.sources.trace import messages
from opprofd.daemon.sources.trace.pacing import Pacing
from opprofd.daemon.sources.trace.parsing import Parser
from opprofd.daemon.sources.trace.source import TracerState, TraceSource
from opprofd.daemon.targets.target import Target
from opprofd.protos.v1.tracing_pb2 import TraceSettings

DEFAULT_STEPS = 3
LONGEST_STEP_NS = 60 * SECOND
"""A window ends, marked as partial, once one step has lasted this long."""

_TICK_S = 0.2
_LOADING_TIMEOUT_NS = 5 * SECOND  # a rank whose agent is slow to load does not hold up the rest for longer
_NOTICE_NS = 100 * MS  # so that every rank has heard before any begins
_MOST_REQUESTS = 16


class JobTracer:
    def __init__(
        self,
        settings: TraceSettings,
        store_events: Callable[[str, bytes], None],
        longest_step_ns: int = LONGEST_STEP_NS,
    ) -> None:
        self._settings = settings
        gpu = settings.gpu if settings.HasField("gpu") else None
        watch = messages.Watch(settings.memory, gpu, settings.nsight, longest_step_ns)
        self._changed = threading.Condition()
        self._shared = TracerState(
            self._changed,
            watch,
            Pacing(settings),
            Parser(),
            store_events,
            settings.timer_only,
            settings.HasField("schedule"),
        )
        self._sources: list[TraceSource] = []
        self._requests: list[tuple[int | None, int]] = []
        self._numbers = itertools.count(1)
        self._loading_since_ns: int | None = None
        self._closed = False
        threading.Thread(target=self._run, name="tracer", daemon=True).start()

    def source(self, target: Target) -> Source:
        source = TraceSource(target, self._shared)
        with self._changed:
            self._sources.append(source)
        return source

    def request(self, steps: int | None = None, at_unix_ns: int | None = None) -> None:
        """One window in every trainer. It waits for agents that are loading, and for the end of a pause."""
        with self._changed:
            self._requests = [*self._requests[1 - _MOST_REQUESTS :], (steps, at_unix_ns or 0)]
            self._changed.notify_all()

    def await_agents(self, timeout_s: float) -> list[OpprofdError]:
        """Gives the cause for each trainer that is left without an agent."""
        with self._changed:
            self._changed.wait_for(lambda: not any(source.undecided for source in self._sources), timeout_s)
            return [source.failure for source in self._sources if source.failure is not None]

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for source in self._sources:
            source.close()
        self._shared.parser.close()

    def _run(self) -> None:
        with self._changed:
            while not self._closed:
                self._sources = [source for source in self._sources if not source.closed]
                for source in self._sources:
                    source.follow_role()
                ready = [source for source in self._sources if source.ready]
                if ready and not self._waits_for_loading():
                    self._send_requests(ready)
                    if not (self._settings.timer_only or self._settings.on_request):
                        self._keep_schedule(ready)
                self._changed.wait(_TICK_S)

    def _waits_for_loading(self) -> bool:
        if not any(source.loading for source in self._sources):
            self._loading_since_ns = None
            return False
        self._loading_since_ns = self._loading_since_ns or now_ns()
        return now_ns() - self._loading_since_ns < _LOADING_TIMEOUT_NS

    def _send_requests(self, ready: list[TraceSource]) -> None:
        """One for much later is kept here, where a pause cannot lose it."""
        soon_ns = now_ns() + SECOND
        for steps, at_unix_ns in self._requests:
            if at_unix_ns <= soon_ns:
                self._ask_for_window(ready, steps, at_unix_ns)
        self._requests = [request for request in self._requests if request[1] > soon_ns]

    def _keep_schedule(self, ready: list[TraceSource]) -> None:
        pacing, newcomers = self._shared.pacing, [source for source in ready if not source.asked_before]
        for source in newcomers:
            source.asked_before = True
        if self._settings.HasField("schedule"):
            schedule = self._settings.schedule
            self._ask(
                newcomers, {name: getattr(schedule, name) for name in schedule.DESCRIPTOR.fields_by_name}
            )
        elif newcomers:
            self._ask_for_window(newcomers)
        elif pacing.due(now_ns()) and not any(source.in_flight for source in ready):
            idle = [source for source in ready if not source.requests]
            if idle:
                pacing.begin_round()
                self._ask_for_window(idle)

    def _ask_for_window(
        self, sources: list[TraceSource], steps: int | None = None, at_unix_ns: int = 0
    ) -> None:
        steps = steps or self._settings.steps
        self._ask(sources, {"record": steps or DEFAULT_STEPS}, at_unix_ns, warms_up=True, flexible=not steps)

    def _ask(
        self, sources: list[TraceSource], schedule: dict[str, int], at_unix_ns: int = 0, **options: bool
    ) -> None:
        due_ns = max(at_unix_ns, now_ns() + (_NOTICE_NS if len(sources) > 1 else 0))
        on_jobs_clock = due_ns - now_ns() + time.time_ns()
        command = messages.Trace(next(self._numbers), schedule, on_jobs_clock, **options)
        for source in sources:
            source.ask(command, due_ns)
