"""Ending the watch of `diagnose` once more time would not change its answer."""

import time

from opprofd.analysis.findings.patience import USUAL_NS, has_seen_enough
from opprofd.analysis.window import in_end_order
from opprofd.analysis.window.jobs import by_job
from opprofd.cli.live.displays import Display
from opprofd.protos.v1.service_pb2 import StreamWindowsResponse
from opprofd.protos.v1.window_pb2 import Window

_REST = 4


class UntilSure(Display):
    def __init__(self) -> None:
        self._windows: list[Window] = []
        self._began_ns = time.monotonic_ns()
        self._asked_ns = self._due_ns = 0
        self._is_sure = self._has_news = False

    def add(self, message: StreamWindowsResponse) -> None:
        self._windows += message.windows

    def refresh(self, report: object, changed: bool) -> bool:
        watched_ns = time.monotonic_ns() - self._began_ns
        # Asking to quit a second time would stop the wait for the last window.
        self._has_news |= changed
        is_worth_asking = self._has_news or self._asked_ns < USUAL_NS <= watched_ns
        if self._is_sure or not is_worth_asking or watched_ns < self._due_ns:
            return True
        jobs = list(by_job(in_end_order(self._windows)).values()) or [self._windows]
        self._is_sure = all(has_seen_enough(own, watched_ns) for own in jobs)
        self._asked_ns, self._has_news = watched_ns, False
        # With many nodes the messages come faster than they can be judged, so most of the time is theirs.
        self._due_ns = watched_ns + _REST * (time.monotonic_ns() - self._began_ns - watched_ns)
        return not self._is_sure
