"""Where a private daemon keeps raw events. A served one has a NodeHistory, with the same methods."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from opprofd.protos.v1.service_pb2 import Job
from opprofd.protos.v1.window_pb2 import Window

if TYPE_CHECKING:  # a private daemon does not load it
    from opprofd.analysis.recording.excerpt import Excerpt

_HELD_EVENT_BYTES = 64 * 2**20


class LatestEvents:
    """The daemon's one client does the recording, and fetches events as they are announced."""

    problem = None
    lost_windows = 0

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._events: dict[str, bytes] = {}

    def add(self, windows: Iterable[Window], attachment: Job | None = None) -> None:
        """Windows are not kept."""

    def attachments(self) -> list[Job]:
        return []

    def sweep(self) -> None:
        """Nothing here expires."""

    def add_events(self, capture_id: str, data: bytes) -> None:
        with self._lock:
            while self._events and sum(map(len, self._events.values())) > _HELD_EVENT_BYTES:
                del self._events[next(iter(self._events))]
            self._events[capture_id] = data

    def events(self, capture_id: str) -> bytes | None:
        with self._lock:
            return self._events.get(capture_id)

    def process_of_capture(self, capture_id: str) -> None:
        """Only a window would tell."""

    def windows(self, *_: object) -> Iterator[Window]:
        return iter(())

    def excerpts(self, *_: object) -> "AbstractContextManager[tuple[list[Excerpt], int]]":
        return nullcontext(([], 0))

    def close(self) -> None:
        self._events.clear()
