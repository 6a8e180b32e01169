"""Strings, frames and stacks, each stored once for the whole file. Stack 0 is the empty one."""

import sqlite3
import zlib
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import chain

from opprofd.analysis.recording.blocks import pack_ids, unpack_ids
from opprofd.analysis.recording.schema import MAX_WINDOW_BYTES, MAX_WINDOW_FRAMES
from opprofd.common.errors import LimitError
from opprofd.common.text import MAX_NAME_CHARS
from opprofd.protos.v1.common_pb2 import StackTable

_WRITER_CACHE_ROWS = 10_000
_READER_CACHE_ROWS = 100_000
_MAX_NAME_BYTES = 8 * MAX_NAME_CHARS


class StackWriter:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._frame = lru_cache(_WRITER_CACHE_ROWS)(partial(_frame_id, database))
        self._stack = lru_cache(_WRITER_CACHE_ROWS)(partial(_stack_id, database))

    def forget(self) -> None:
        """Needed after a rollback, which takes back the ids that were given out."""
        self._frame.cache_clear()
        self._stack.cache_clear()

    def store(self, table: StackTable) -> list[int]:
        strings = list(table.strings)
        ids = [self._frame(strings[f.function], strings[f.file], f.line) for f in table.frames]
        return [self._stack(pack_ids([ids[index] for index in stack.frames])) for stack in table.stacks]


def _stack_id(database: sqlite3.Connection, frames: bytes) -> int:
    return row_id(database, "stacks", crc32=zlib.crc32(frames), frames=frames) if frames else 0


def _frame_id(database: sqlite3.Connection, function: str, file: str, line: int) -> int:
    function_id, file_id = (row_id(database, "strings", text=text) for text in (function, file))
    return row_id(database, "frames", function=function_id, file=file_id, line=line)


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
        string = lru_cache(_READER_CACHE_ROWS)(partial(_read_string, database))
        self._frame = lru_cache(_READER_CACHE_ROWS)(partial(_read_frame, database, string))
        self._stack = lru_cache(_READER_CACHE_ROWS)(partial(_read_stack, database))

    def fill(self, table: StackTable, stack_ids: list[int]) -> None:
        """Gives an empty `table` these stacks, in this order."""
        if not stack_ids:
            return
        stacks, frame_count = [], 0
        for stack_id in stack_ids:
            stacks.append(self._stack(stack_id) if stack_id else [])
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


def _read_stack(database: sqlite3.Connection, stack_id: int) -> list[int]:
    query = f"SELECT crc32, substr(frames, 1, {MAX_WINDOW_BYTES}) FROM stacks WHERE id = ?"
    row = database.execute(query, (stack_id,)).fetchone()
    if row is None or zlib.crc32(row[1]) != row[0]:
        raise sqlite3.DatabaseError("a stack is missing or altered")
    return unpack_ids(row[1])


def _read_frame(
    database: sqlite3.Connection, string: Callable[[int], str], frame_id: int
) -> tuple[str, str, int]:
    row = database.execute("SELECT function, file, line FROM frames WHERE id = ?", (frame_id,)).fetchone()
    if row is None:
        raise sqlite3.DatabaseError("a frame is missing")
    return string(row[0]), string(row[1]), row[2]


def _read_string(database: sqlite3.Connection, string_id: int) -> str:
    # As bytes, since substr() would end a text at its first NUL.
    query = f"SELECT substr(CAST(text AS BLOB), 1, {_MAX_NAME_BYTES}) FROM strings WHERE id = ?"
    row = database.execute(query, (string_id,)).fetchone()
    if row is None:
        raise sqlite3.DatabaseError("a name is missing")
    return (row[0] or b"").decode(errors="replace")
