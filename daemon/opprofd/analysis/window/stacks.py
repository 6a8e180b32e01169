"""Python stacks, and the table in which a message stores each one once."""

from functools import lru_cache

import msgspec

from opprofd.common.text import storable
from opprofd.protos.v1 import common_pb2


class Frame(msgspec.Struct, frozen=True, order=True, cache_hash=True, gc=False):
    function: str
    file: str
    line: int


Stack = tuple[Frame, ...]
"""Outermost frame first."""


class StackInterner:
    """Fills an empty StackTable, and gives the index by which rows refer to a stack."""

    def __init__(self, table: common_pb2.StackTable) -> None:
        self._table = table
        self._strings: dict[str, int] = {}
        self._frames: dict[Frame, int] = {}
        self._stacks: dict[Stack, int] = {}
        self._string("")
        self.index(())

    def __len__(self) -> int:
        return len(self._stacks)

    def __contains__(self, stack: Stack) -> bool:
        return stack in self._stacks

    def index(self, stack: Stack) -> int:
        found = self._stacks.get(stack)
        if found is None:
            found = self._stacks[stack] = len(self._stacks)
            self._table.stacks.add(frames=[self._frame(frame) for frame in stack])
        return found

    def _frame(self, frame: Frame) -> int:
        found = self._frames.get(frame)
        if found is None:
            found = self._frames[frame] = len(self._frames)
            line = frame.line if 0 <= frame.line < 2**31 else 0  # a torn read can give any number
            self._table.frames.add(
                function=self._string(frame.function), file=self._string(frame.file), line=line
            )
        return found

    def _string(self, text: str) -> int:
        found = self._strings.get(text)
        if found is None:
            found = self._strings[text] = len(self._strings)
            self._table.strings.append(storable(text))
        return found


def decode_stacks(table: common_pb2.StackTable) -> list[Stack]:
    """The table's stacks by index. A message without a table has only the empty stack."""
    return list(_decoded(table.SerializeToString()))


@lru_cache(maxsize=8)
def _decoded(data: bytes) -> list[Stack]:
    """One report asks about ten times for each of its windows."""
    table = common_pb2.StackTable.FromString(data)
    strings = list(table.strings)
    frames = [_shared_frame(strings[one.function], strings[one.file], one.line) for one in table.frames]
    return [tuple(map(frames.__getitem__, stack.frames)) for stack in table.stacks] or [()]


_shared_frame = lru_cache(maxsize=8192)(Frame)
"""Stacks compare many times faster where their equal frames are the same objects."""
