"""The three formats in which a code object maps its instructions to lines.

Each decoder yields the byte offsets at which a line begins, with its number. An instruction that has no line
keeps the one before, as it does for py-spy.
"""

import re
import struct
from collections.abc import Iterator

_PAIR = struct.Struct("Bb")
_NO_LINE = -128
# Only the first byte of an entry has its top bit set. A varint has six bits to a byte, and 0x40 for "more".
_ENTRY = re.compile(rb"([\x80-\xff])([\x40-\x7f]{0,5}[\x00-\x3f])?")
_ONE_LINE_0, _ONE_LINE_2, _NO_COLUMNS, _LONG = 10, 12, 13, 14


def decode(version: tuple[int, int], table: bytes, first_line: int) -> tuple[list[int], list[int]]:
    """Offsets, rising from 0, and the line that holds from each on."""
    decoder = _locations if version >= (3, 11) else _linetable if version == (3, 10) else _lnotab
    offsets, lines = [0], [first_line]
    for offset, line in decoder(table, first_line):
        if offset == offsets[-1]:
            lines[-1] = line
        elif line != lines[-1]:
            offsets.append(offset)
            lines.append(line)
    return offsets, lines


def _lnotab(table: bytes, line: int) -> Iterator[tuple[int, int]]:
    offset = 0
    for length, change in _PAIR.iter_unpack(table[: len(table) & -2]):
        offset, line = offset + length, line + change
        yield offset, line


def _linetable(table: bytes, line: int) -> Iterator[tuple[int, int]]:
    offset = 0
    for length, change in _PAIR.iter_unpack(table[: len(table) & -2]):
        line += 0 if change == _NO_LINE else change
        yield offset, line
        offset += length


def _locations(table: bytes, line: int) -> Iterator[tuple[int, int]]:
    offset = 0
    for (head,), varint in _ENTRY.findall(table):
        form = head >> 3 & 15
        if form in (_NO_COLUMNS, _LONG):
            value = sum((part & 63) << 6 * index for index, part in enumerate(varint))
            line += -(value >> 1) if value & 1 else value >> 1
        elif _ONE_LINE_0 <= form <= _ONE_LINE_2:
            line += form - _ONE_LINE_0
        yield offset, line
        offset += 2 * ((head & 7) + 1)
