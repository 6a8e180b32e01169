"""Ending the watch of `diagnose` once more time would not change its answer."""

import time
from collections.abc import Collection

from opprofd.analysis.findings.patience import USUAL_NS, has_seen_enough
from opprofd.analysis.window import end_unix_ns, in_end_order
from opprofd.analysis.window.jobs import by_job
from opprofd.cli.live.displays import Display
from opprofd.common.grouping import group_by
from opprofd.protos.v1.service_pb2 import StreamWindowsResponse
from opprofd.protos.v1.window_pb2 import Window

_REST = 4  # times as long as judging took: with many nodes, the messages need most of the time


class UntilSure(Display):
    """The streams of the `joined` attachments begin with stored windows, which count as time watched."""

    def __init__(self, joined: Collection[str] = ()) -> None:
        self._windows: list[Window] = []
        self._behind = set(joined) or None
        self._began_ns = time.monotonic_ns()
        self._asked_ns = self._due_ns = 0
        self._is_sure = self._has_news = False

    def add(self, message: StreamWindowsResponse) -> None:
        self._windows += message.windows
        if self._behind and message.HasField("verdict"):  # a stored interval has none
            self._behind.discard(message.attachment_id)

    def refresh(self, report: object, changed: bool) -> bool:
        watched_ns = time.monotonic_ns() - self._began_ns
        self._has_news |= changed
        is_worth_asking = self._has_news or self._asked_ns < USUAL_NS <= watched_ns
        # Asking to quit a second time would stop the wait for the last window.
        if self._is_sure or not is_worth_asking or watched_ns < self._due_ns:
            return True
        jobs = list(by_job(in_end_order(self._windows)).values()) or [self._windows]
        self._is_sure = all(has_seen_enough(own, max(watched_ns, self._stored_ns(own))) for own in jobs)
        self._asked_ns, self._has_news = watched_ns, False
        self._due_ns = watched_ns + _REST * (time.monotonic_ns() - self._began_ns - watched_ns)
        return not self._is_sure

    def _stored_ns(self, windows: list[Window]) -> int:
        """How long all of their attachments have been seen, once every stream has caught up."""
        if self._behind != set():
            return 0
        spans = (
            end_unix_ns(own[-1]) - own[0].start_unix_ns
            for own in group_by(windows, lambda window: window.attachment_id).values()
        )
        return min(spans, default=0)
