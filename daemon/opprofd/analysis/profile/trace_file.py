"""A trace file as one traced window for each of its processes."""

import copy
from pathlib import Path

import msgspec
import numpy as np

from opprofd.analysis.traces import EventList, read_trace, summarize
from opprofd.analysis.traces.events import Mask
from opprofd.analysis.window import process_key
from opprofd.common.grouping import group_by
from opprofd.common.text import storable
from opprofd.protos.v1.window_pb2 import Window


class TraceFile:
    def __init__(self, path: Path, events: EventList, name: str = "") -> None:
        self._path = path
        self._events = events
        self._name = name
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
        window.process.name = storable(label or self._name or window.process.name or self._path.name)
        owner = label, self._name, self.rank
        while owners.setdefault(process_key(window), owner) != owner:
            window.process.start_ticks += 1
        return window, events


def open_trace(path: Path) -> list[TraceFile]:
    """Only a timeline that we merged holds several processes."""
    events = read_trace(path)
    parts_of = group_by(events.origins, events.origins.__getitem__)
    if len(parts_of) < 2 or not len(events):
        return [TraceFile(path, events)]
    parts = events.thread_field("part")[events.rows["thread"]]
    files: list[TraceFile] = []
    for origin, numbers in parts_of.items():
        own = narrowed(events, np.isin(parts, numbers))
        own.header = msgspec.structs.replace(
            events.header,
            framework=origin.framework,
            host=origin.host,
            pid=origin.pid,
            rank=origin.rank,
            losses={} if files else events.header.losses,  # they are the whole file's, and count once
        )
        if len(own):
            files.append(TraceFile(path, own, origin.name))
    return files


def narrowed(events: EventList, keep: Mask) -> EventList:
    part = copy.copy(events)
    part.rows = events.rows[keep]
    return part
