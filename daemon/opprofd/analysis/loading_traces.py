"""A trace file as one traced window of one process."""

import copy
from pathlib import Path

from opprofd.analysis.text import storable
from opprofd.analysis.traces import EventList, is_trace, read_trace, summarize
from opprofd.analysis.traces.events import Mask
from opprofd.analysis.windows import process_key
from opprofd.protos.v1.window_pb2 import Window

__all__ = ["TraceFile", "is_trace", "narrowed"]


class TraceFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._events = read_trace(path)
        self.rank = self._events.header.rank

    def span(self) -> tuple[int, int]:
        return self._events.span()

    def capture(
        self, since_unix_ns: int, until_unix_ns: int, label: str, owners: dict[object, object]
    ) -> tuple[Window, EventList] | None:
        """The events that ended in the range, and their tables.

        `owners` keeps apart the ranks and labels that share a PID, as they do in containers.
        """
        events = self._events
        start, end = self.span()
        if since_unix_ns > start or until_unix_ns < end:
            ends = events.rows["start_unix_ns"] + events.rows["duration_ns"]
            events = narrowed(
                events, (ends > max(since_unix_ns, start - 1)) & (ends <= min(until_unix_ns, end))
            )
            if not len(events):
                return None
        window = summarize(events)
        window.process.name = storable(label or window.process.name or self._path.name)
        while owners.setdefault(process_key(window), (label, self.rank)) != (label, self.rank):
            window.process.start_ticks += 1
        return window, events


def narrowed(events: EventList, keep: Mask) -> EventList:
    part = copy.copy(events)
    part.rows = events.rows[keep]
    return part
