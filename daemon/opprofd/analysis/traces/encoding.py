"""An EventList as recordings store it: a magic word, a version, and a deflated MessagePack document.

The document holds each column of ROW as little-endian bytes, starts as differences. Recordings are kept
for good and may be somebody else's, so every index is checked, and a change of meaning needs a new version.
"""

import struct
import zlib
from typing import NamedTuple

import msgspec
import numpy as np

from opprofd.analysis.traces.events import (
    MAX_TIME_NS,
    ROW,
    STRING_COLUMNS,
    Header,
    Kind,
    Pool,
    Rows,
    Thread,
    is_summable,
)
from opprofd.analysis.window.stacks import Frame, Stack
from opprofd.common.errors import LimitError, OpprofdError
from opprofd.common.text import storable

VERSION = 1
MAX_DECODED_BYTES = 2 * 2**30

_MAGIC = b"OPEV"
_PREFIX = struct.Struct("<4sHQ")  # magic, version, size of the inflated document
_DEFLATE_LEVEL = 3
_INT32 = range(-(2**31), 2**31)


class Parts(NamedTuple):
    """The fields of an EventList that are stored."""

    header: Header
    strings: Pool[str]
    threads: Pool[Thread]
    stacks: Pool[Stack]
    rows: Rows


class _Document(msgspec.Struct):
    header: Header
    count: int
    strings: list[str]
    threads: list[Thread]
    frames: list[tuple[str, str, int]]
    stacks: list[list[int]]
    columns: dict[str, bytes]
    """Without those that hold only zeros."""


def encode(events: Parts) -> bytes:
    frames: Pool[Frame] = Pool()
    stacks = [[frames.index(frame) for frame in stack] for stack in events.stacks.values]
    columns = {name: events.rows[name] for name in ROW.names or ()}
    columns["start_unix_ns"] = np.diff(columns["start_unix_ns"], prepend=0).astype("<i8")
    document = _Document(
        events.header,
        len(events.rows),
        [text.encode(errors="backslashreplace").decode() for text in events.strings.values],
        events.threads.values,
        [(storable(frame.function), storable(frame.file), frame.line) for frame in frames.values],
        stacks,
        {name: column.tobytes() for name, column in columns.items() if column.any()},
    )
    packed = msgspec.msgpack.encode(document)
    return _PREFIX.pack(_MAGIC, VERSION, len(packed)) + zlib.compress(packed, _DEFLATE_LEVEL)


def decode(data: bytes) -> Parts:
    if len(data) < _PREFIX.size or not data.startswith(_MAGIC):
        raise _damaged("they do not begin as events do")
    _, version, size = _PREFIX.unpack_from(data)
    if version > VERSION:
        raise OpprofdError(
            f"the stored events have version {version}, and this opprofd reads up to {VERSION}",
            "upgrade opprofd",
        )
    if size > MAX_DECODED_BYTES:
        raise _too_large()
    try:
        inflater = zlib.decompressobj()
        packed = inflater.decompress(data[_PREFIX.size :], size + 1)
        if len(packed) != size or not inflater.eof:
            raise ValueError("their size is wrong")
        events = _from_document(msgspec.msgpack.decode(packed, type=_Document))
        _check(events)
    except (zlib.error, msgspec.DecodeError, ValueError, RecursionError) as error:
        raise _damaged(str(error)) from None
    return events


def _from_document(document: _Document) -> Parts:
    # Every row has a kind, so a count that the data does not back is refused before memory is taken for it.
    if len(document.columns.get("kind", b"")) != document.count:
        raise ValueError("their count is wrong")
    if document.count * ROW.itemsize > MAX_DECODED_BYTES:
        raise _too_large()
    frames = [Frame(*frame) for frame in document.frames]
    if any(not 0 <= index < len(frames) for stack in document.stacks for index in stack):
        raise ValueError("a stack names a frame that is not there")
    stacks = Pool(tuple(frames[index] for index in stack) for stack in document.stacks)
    rows = np.zeros(document.count, ROW)
    for name in ROW.names or ():
        if name in document.columns:
            column = np.frombuffer(document.columns[name], "u1" if name == "backward" else ROW[name])
            if len(column) != document.count:
                raise ValueError(f"column {name} has the wrong length")
            rows[name] = column.cumsum() if name == "start_unix_ns" else column
    return Parts(document.header, Pool(document.strings), Pool(document.threads), stacks, rows)


def _check(events: Parts) -> None:
    header = events.header
    if events.strings.values[:1] != [""] or events.stacks.values[:1] != [()]:
        raise ValueError("the empty string or stack is missing")
    if any(number not in _INT32 for number in (header.pid, header.rank or 0, header.world_size or 0)):
        raise ValueError("the process is out of range")
    if any(not 0 <= count < 2**48 for count in header.losses.values()):
        raise ValueError("a loss is out of range")
    if any(max(abs(t.tid), abs(t.device), abs(t.part)) >= 2**63 for t in events.threads.values):
        raise ValueError("a thread is out of range")
    if not np.isin(events.rows["kind"], list(Kind)).all():
        raise ValueError("an event is of no known kind")
    if not is_summable(events.rows):
        raise ValueError("their times or sizes are impossibly large")
    limits = dict.fromkeys(STRING_COLUMNS, len(events.strings))
    limits |= {"thread": len(events.threads), "stack": len(events.stacks)}
    limits |= {"start_unix_ns": MAX_TIME_NS, "duration_ns": MAX_TIME_NS}
    for name, limit in limits.items():
        column = events.rows[name]
        if len(column) and not 0 <= int(column.min()) <= int(column.max()) < limit:
            raise ValueError(f"column {name} is out of range")


def _too_large() -> LimitError:
    cause = f"the stored events take more than {MAX_DECODED_BYTES // 2**30} GiB, which is the limit"
    return LimitError(cause, "trace fewer steps")


def _damaged(why: str) -> OpprofdError:
    return OpprofdError(
        f"the stored events are damaged: {why}", "the recording's tables can still be reported"
    )
