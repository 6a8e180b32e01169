"""A window in its stored form: compressed, and with file-wide stack ids in place of its stack table.

The indices in the window's rows are left alone. So fields that this version does not know are kept as
they are, whether or not they refer to stacks.
"""

import sqlite3
import zlib
from collections.abc import Iterable
from typing import NamedTuple

from opprofd.analysis.recording.schema import MAX_WINDOW_BYTES, Block
from opprofd.analysis.recording.validation import check_times
from opprofd.analysis.window.merge import WindowSum
from opprofd.common.errors import LimitError
from opprofd.protos.v1.common_pb2 import Stack
from opprofd.protos.v1.window_pb2 import Window

_SMALL_ROLLUP_BYTES = 128 * 2**10
_TOO_BIG = f"a window is larger than the limit of {MAX_WINDOW_BYTES >> 20} MiB"
_COLUMNS = f"substr(stacks, 1, {MAX_WINDOW_BYTES}), substr(data, 1, {MAX_WINDOW_BYTES})"


class Stored(NamedTuple):
    window: Window
    """Without a stack table."""
    stack_ids: list[int]
    """The file's id for each stack index."""


def pack_ids(ids: Iterable[int]) -> bytes:
    return Stack(frames=ids).SerializeToString()


def unpack_ids(data: bytes | None) -> list[int]:
    return list(Stack.FromString(data or b"").frames)  # substr() of an empty blob is NULL


def pack(stored: Stored) -> tuple[bytes, bytes]:
    """The `stacks` and `data` columns."""
    data = stored.window.SerializeToString()
    if len(data) > MAX_WINDOW_BYTES:
        raise LimitError(_TOO_BIG)
    return pack_ids(stored.stack_ids), zlib.compress(data)


def fetch(database: sqlite3.Connection, block: Block) -> Stored:
    """A roll-up that was not stored is made from its parts."""
    if block.level:
        query = f"SELECT {_COLUMNS} FROM rollups WHERE stream = ? AND level = ? AND position = ?"
        row = database.execute(query, block).fetchone()
        if row is None:
            return roll_up(fetch(database, child) for child in block.children())
    else:
        query = f"SELECT {_COLUMNS} FROM windows WHERE stream = ? AND position = ?"
        row = database.execute(query, (block.stream, block.position)).fetchone()
        if row is None:
            raise sqlite3.DatabaseError("a window is missing")
    window = Window.FromString(_inflate(row[1]))
    check_times(window)
    return Stored(window, unpack_ids(row[0]))


def _inflate(data: bytes) -> bytes:
    inflater = zlib.decompressobj()
    inflated = inflater.decompress(data, MAX_WINDOW_BYTES + 1)
    if len(inflated) > MAX_WINDOW_BYTES:
        raise LimitError(_TOO_BIG)
    if not inflater.eof:
        raise zlib.error("a window is cut short")
    return inflated


def roll_up(parts: Iterable[Stored]) -> Stored:
    """The merge of `parts`."""
    total, indices = WindowSum(), {0: 0}
    for window, stack_ids in parts:
        total.add_renumbered(window, [indices.setdefault(one, len(indices)) for one in stack_ids] or [0])
    merged = total.window()
    merged.ClearField("stack_table")
    return Stored(merged, list(indices))


def worthwhile_roll_up(database: sqlite3.Connection, block: Block) -> Stored | None:
    """None where rows keep being new: each level would take eight times the memory, and save readers nothing."""
    query = "SELECT 1 FROM rollups WHERE stream = ? AND level = ? AND position = ?"
    if block.level > 1 and not all(database.execute(query, child).fetchone() for child in block.children()):
        return None
    parts = [fetch(database, child) for child in block.children()]
    largest_bytes = max(part.window.ByteSize() for part in parts)
    total = roll_up(parts)
    return total if total.window.ByteSize() <= max(_SMALL_ROLLUP_BYTES, 4 * largest_bytes) else None
