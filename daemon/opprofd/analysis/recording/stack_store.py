"""Strings, frames and stacks, each stored once for the whole file. Stack 0 is the empty one."""

import sqlite3
import zlib
from itertools import chain

from opprofd.analysis.recording.blocks import pack_ids, unpack_ids
from opprofd.analysis.recording.schema import MAX_WINDOW_BYTES, MAX_WINDOW_FRAMES
from opprofd.common.errors import LimitError
from opprofd.common.text import MAX_NAME_CHARS
from opprofd.protos.v1.common_pb2 import StackTable

_WRITER_CACHE_ROWS = 10_000
_READER_CACHE_ROWS = 200_000
_MAX_NAME_BYTES = 8 * MAX_NAME_CHARS

_FrameKey = tuple[str, str, int]


class StackWriter:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._frames: dict[_FrameKey, int] = {}
        self._stacks: dict[bytes, int] = {}

    def forget(self) -> None:
        """Needed after a rollback, which takes back the ids that were given out."""
        self._frames.clear()
        self._stacks.clear()

    def store(self, table: StackTable) -> list[int]:
        if len(self._frames) + len(self._stacks) > _WRITER_CACHE_ROWS:
            self.forget()
        strings = list(table.strings)
        ids = [self._frame((strings[f.function], strings[f.file], f.line)) for f in table.frames]
        return [self._stack(pack_ids([ids[index] for index in stack.frames])) for stack in table.stacks]

    def _stack(self, frames: bytes) -> int:
        if frames and frames not in self._stacks:
            self._stacks[frames] = row_id(self._database, "stacks", crc32=zlib.crc32(frames), frames=frames)
        return self._stacks.get(frames, 0)

    def _frame(self, frame: _FrameKey) -> int:
        if frame not in self._frames:
            function, file = (row_id(self._database, "strings", text=text) for text in frame[:2])
            self._frames[frame] = row_id(
                self._database, "frames", function=function, file=file, line=frame[2]
            )
        return self._frames[frame]


def row_id(database: sqlite3.Connection, table: str, **columns: object) -> int:
    """The id of the row with these values, which is added if it is new."""
    values = tuple(columns.values())
    matches = " AND ".join(f"{name} = ?" for name in columns)
    row = database.execute(f"SELECT id FROM {table} WHERE {matches}", values).fetchone()
    if row is not None:
        return int(row[0])
    insert = f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(values))})"
    return database.execute(insert, values).lastrowid or 0


class StackReader:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._strings: dict[int, str] = {}
        self._frames: dict[int, _FrameKey] = {}
        self._stacks: dict[int, list[int]] = {}

    def fill(self, table: StackTable, stack_ids: list[int]) -> None:
        """Gives an empty `table` these stacks, in this order."""
        if not stack_ids:
            return
        if len(self._frames) + len(self._stacks) > _READER_CACHE_ROWS:
            self._strings.clear()
            self._frames.clear()
            self._stacks.clear()
        stacks, frame_count = [], 0
        for stack_id in stack_ids:
            stacks.append(self._stack(stack_id))
            frame_count += len(stacks[-1]) + 1
            if frame_count > MAX_WINDOW_FRAMES:
                raise LimitError(f"a window's stacks exceed the limit of {MAX_WINDOW_FRAMES:,} frames")
        indices = {frame_id: index for index, frame_id in enumerate(dict.fromkeys(chain(*stacks)))}
        strings = {"": 0}
        add_frame, add_stack, index_of = table.frames.add, table.stacks.add, indices.__getitem__
        for function, file, line in map(self._frame, indices):
            function_index = strings.setdefault(function, len(strings))
            add_frame(function=function_index, file=strings.setdefault(file, len(strings)), line=line)
        table.strings.extend(strings)
        for stack in stacks:
            add_stack(frames=list(map(index_of, stack)))

    def _stack(self, stack_id: int) -> list[int]:
        if stack_id and stack_id not in self._stacks:
            query = f"SELECT crc32, substr(frames, 1, {MAX_WINDOW_BYTES}) FROM stacks WHERE id = ?"
            row = self._database.execute(query, (stack_id,)).fetchone()
            if row is None or zlib.crc32(row[1]) != row[0]:
                raise sqlite3.DatabaseError("a stack is missing or altered")
            self._stacks[stack_id] = unpack_ids(row[1])
        return self._stacks.get(stack_id, [])

    def _frame(self, frame_id: int) -> _FrameKey:
        if frame_id not in self._frames:
            query = "SELECT function, file, line FROM frames WHERE id = ?"
            row = self._database.execute(query, (frame_id,)).fetchone()
            if row is None:
                raise sqlite3.DatabaseError("a frame is missing")
            self._frames[frame_id] = self._string(row[0]), self._string(row[1]), row[2]
        return self._frames[frame_id]

    def _string(self, string_id: int) -> str:
        if string_id not in self._strings:
            # As bytes, since substr() would end a text at its first NUL.
            query = f"SELECT substr(CAST(text AS BLOB), 1, {_MAX_NAME_BYTES}) FROM strings WHERE id = ?"
            row = self._database.execute(query, (string_id,)).fetchone()
            if row is None:
                raise sqlite3.DatabaseError("a name is missing")
            self._strings[string_id] = (row[0] or b"").decode(errors="replace")
        return self._strings[string_id]
