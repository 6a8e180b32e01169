"""Reading a recording, also while it is written."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from opprofd.analysis.recording import blocks
from opprofd.analysis.recording.opening import has_table, open_read_only, reading
from opprofd.analysis.recording.schema import EVENTS_TOO_LARGE, MAX_EVENTS_BYTES, MAX_WINDOW_BYTES, Block
from opprofd.analysis.recording.stack_store import StackReader
from opprofd.analysis.recording.validation import check_numbers, check_stack_indices
from opprofd.common.errors import LimitError
from opprofd.common.units import SECOND
from opprofd.protos.v1.service_pb2 import Job
from opprofd.protos.v1.window_pb2 import Window

EARLIEST = -(2**63)
LATEST = 2**63 - 1
_PAGE_ROWS = 4096


class StreamKey(NamedTuple):
    host: str
    pid: int
    start_ticks: int
    attachment_id: str


class Entry(NamedTuple):
    """A window in the index."""

    end_unix_ns: int
    stream: int
    position: int
    sequence: int

    @property
    def block(self) -> Block:
        return Block(self.stream, 0, self.position)


class Recording:
    """For one thread at a time. A fault in the file raises an OpprofdError that names it."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        cleanup = contextlib.ExitStack()
        self.close = weakref.finalize(self, cleanup.close)
        with reading(self.path):
            self._database = open_read_only(self.path, cleanup)
        self._stacks = StackReader(self._database)

    def streams(self) -> dict[int, StreamKey]:
        query = "SELECT id, host, pid, start_ticks, attachment_id FROM streams"
        return {row[0]: StreamKey(*row[1:]) for row in self._rows((int, str, int, int, str), query)}

    def entries(self, since_unix_ns: int = EARLIEST, until_unix_ns: int = LATEST) -> Iterator[Entry]:
        """The windows with since < end <= until, by their end.

        Read a page at a time: an open query would keep the writer's log from being emptied.
        """
        query = (
            "SELECT end_unix_ns, stream, position, sequence FROM windows"
            " WHERE (end_unix_ns, stream, position) > (?, ?, ?) AND end_unix_ns <= ?"
            f" ORDER BY end_unix_ns, stream, position LIMIT {_PAGE_ROWS}"
        )
        after, until = (_clamp(since_unix_ns), LATEST, LATEST), _clamp(until_unix_ns)
        while page := self._rows((int,) * 4, query, *after, until):
            with reading(self.path):
                if page[-1][:3] <= after:
                    raise ValueError("its index is out of order")
            yield from map(Entry._make, page)
            after = page[-1][:3]

    def span(self) -> tuple[int, int] | None:
        """From the start of the first window to the end of the last."""
        first = next(self.entries(), None)
        if first is None:
            return None
        [(end,)] = self._rows((int,), "SELECT max(end_unix_ns) FROM windows")
        # Processes that begin together end their first windows together, in no particular order.
        early = self.entries(until_unix_ns=first.end_unix_ns + SECOND)
        return min(self.peek(entry.block).start_unix_ns for entry in early), end

    def marked(self, column: Literal["captures", "dumps"]) -> list[Block]:
        """The windows that hold any of those."""
        rows = self._rows((int, int), f"SELECT stream, position FROM windows WHERE {column} > 0")
        return [Block(stream, 0, position) for stream, position in rows]

    def counters(self) -> Counter[str]:
        return Counter(dict(self._rows((str, int), "SELECT name, value FROM counters")))

    def last_block(self, stream: int) -> Block:
        [(position,)] = self._rows((int,), "SELECT max(position) FROM windows WHERE stream = ?", stream)
        return Block(stream, 0, position)

    def listed_attachments(self) -> list[Job]:
        """What a daemon noted of each attachment as it wrote this file."""
        with reading(self.path):
            if not has_table(self._database, "attachments"):
                return []
            query = f"SELECT start_unix_ns, substr(job, 1, {MAX_WINDOW_BYTES}) FROM attachments"
            jobs = []
            for start_unix_ns, data in self._rows((int, bytes), query):
                jobs.append(Job.FromString(data))
                jobs[-1].start_unix_ns = start_unix_ns
            return jobs

    def window(self, block: Block) -> Window:
        with reading(self.path):
            return self._complete(blocks.fetch(self._database, block))

    def peek(self, block: Block) -> Window:
        """The window without its stack table, which is most of the work."""
        with reading(self.path):
            return blocks.fetch(self._database, block).window

    def total(self, parts: Iterable[Block]) -> Window:
        with reading(self.path):
            return self._complete(blocks.roll_up(blocks.fetch(self._database, part) for part in parts))

    def events(self, capture_id: str) -> bytes | None:
        with reading(self.path):
            query = "SELECT rowid, length(data) FROM events WHERE capture_id = ?"
            row = self._database.execute(query, (capture_id,)).fetchone()
            if row is None:
                return None
            if row[1] > MAX_EVENTS_BYTES:
                raise LimitError(*EVENTS_TOO_LARGE)
        [(data,)] = self._rows((bytes,), "SELECT data FROM events WHERE rowid = ?", row[0])
        return bytes(data)

    def _complete(self, stored: blocks.Stored) -> Window:
        window = stored.window
        window.ClearField("stack_table")
        check_numbers(window)
        check_stack_indices(window, len(stored.stack_ids))
        self._stacks.fill(window.stack_table, stored.stack_ids)
        return window

    def _rows(self, types: tuple[type, ...], query: str, *values: object) -> list[Any]:
        """SQLite lets any column hold any type."""
        with reading(self.path):
            rows = self._database.execute(query, values).fetchall()
            for column, wanted in zip(zip(*rows, strict=True), types, strict=False):
                if set(map(type, column)) != {wanted}:
                    raise TypeError("a column holds the wrong type")
            return rows


def _clamp(unix_ns: int) -> int:
    return max(EARLIEST, min(unix_ns, LATEST))
