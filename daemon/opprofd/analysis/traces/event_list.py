"""The raw events of one traced window of one process.

Readers make an `EventList`; `summarize` and the exports read it. Nesting is not stored: an event lies
inside whatever surrounds it in time on its thread.
"""

import re
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from opprofd.analysis.traces import encoding
from opprofd.analysis.traces.events import (
    ROW,
    STRING_COLUMNS,
    Event,
    Header,
    Ints,
    Kind,
    Mask,
    Origin,
    Pool,
    Rows,
    Thread,
    is_summable,
)
from opprofd.analysis.window.stacks import Stack
from opprofd.common.text import storable


class EventList:
    """`rows` is an array of ROW, in no particular order. String 0 and stack 0 are the empty ones.

    To annotate a row: `events.rows["shapes"][i] = events.strings.index("[[2,3]]")`.
    """

    def __init__(self, header: Header | None = None, events: Iterable[Event] = ()) -> None:
        self.header = header or Header()
        self.strings: Pool[str] = Pool([""])
        self.stacks: Pool[Stack] = Pool([()])
        self.threads: Pool[Thread] = Pool()
        self.origins: dict[int, Origin] = {}
        """By part, and only as read from our own timeline: it is not encoded."""
        self.rows: Rows = np.empty(0, ROW)
        self.extend(events)

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Event]:
        """Slow, at about a microsecond a field: whatever reads every event of a large trace uses `rows`."""
        return map(self.event, range(len(self)))

    def event(self, index: int) -> Event:
        values = dict(zip(ROW.names or (), self.rows[index].item(), strict=True))
        values |= {column: self.strings[values[column]] for column in STRING_COLUMNS}
        values["kind"] = Kind(values["kind"])
        values["thread"] = self.threads[values["thread"]]
        values["stack"] = self.stacks[values["stack"]]
        return Event(**values)

    def extend(self, events: Iterable[Event]) -> None:
        """Copies all rows, so add many events at once."""
        self.rows = np.concatenate([self.rows, np.fromiter(map(self._row, events), ROW)])

    def _row(self, event: Event) -> tuple[int, ...]:
        string = self.strings.index
        return (
            event.kind,
            string(storable(event.name)),
            self.threads.index(event.thread),
            event.start_unix_ns,
            event.duration_ns,
            event.link,
            event.backward,
            string(event.shapes),
            string(event.dtypes),
            string(storable(event.module)),
            self.stacks.index(event.stack),
            event.size_bytes,
            event.held_bytes,
            string(event.detail),
        )

    def of_kind(self, *kinds: Kind) -> Mask:
        wanted = np.zeros(256, np.bool_)
        wanted[list(kinds)] = True
        return wanted.take(self.rows["kind"])

    def named(self, pattern: re.Pattern[str], *kinds: Kind) -> Mask:
        """The rows of these kinds whose name the pattern matches from its start."""
        return self.where(pattern.match, *kinds)

    def where(self, is_wanted: Callable[[str], object], *kinds: Kind) -> Mask:
        """The rows of these kinds whose name is wanted. Each name is asked once."""
        rows = self.of_kind(*kinds)
        matches = np.zeros(len(self.strings), np.bool_)
        for name in np.flatnonzero(np.bincount(self.rows["name"][rows])).tolist():
            matches[name] = bool(is_wanted(self.strings[name]))
        return rows & matches.take(self.rows["name"])

    def thread_field(self, field: str) -> Ints:
        """A number of `Thread`, by thread index."""
        return np.array([getattr(thread, field) for thread in self.threads.values], np.int64)

    def lose(self, kind: str, count: int = 1) -> None:
        if count:
            self.header.losses[kind] = self.header.losses.get(kind, 0) + count

    def span(self) -> tuple[int, int]:
        """From the first start to the last end, in Unix nanoseconds."""
        if not len(self):
            return 0, 0
        starts = self.rows["start_unix_ns"]
        return int(starts.min()), int((starts + self.rows["duration_ns"]).max())

    def is_summable(self) -> bool:
        """Whether its times and sizes can be added up in 64 bits, as those of any real trace can."""
        return is_summable(self.rows)

    def encode(self) -> bytes:
        return encoding.encode(
            encoding.Parts(self.header, self.strings, self.threads, self.stacks, self.rows)
        )

    @staticmethod
    def decode(data: bytes) -> "EventList":
        events = EventList()
        events.header, events.strings, events.threads, events.stacks, events.rows = encoding.decode(data)
        return events
