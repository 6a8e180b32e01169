"""The C frames of the interpreter's loop in a snapshot, and where their variables are.

Across a call, a function keeps each variable in a callee-saved register or in a slot of its frame. A register's
value is on the stack if one of the callees saved it, and otherwise still in the register.
"""

from typing import NamedTuple

from opprofd.analysis.classify.frameworks.runtimes import BYTECODE
from opprofd.daemon.sources.native.unwind.dwarf import SAVED_REGISTERS
from opprofd.daemon.sources.native.unwind.library import Site

REGISTERS = len(SAVED_REGISTERS)
_WORD = 8
_MOST_SLOTS = 128
_MOST_CALLS = 64
_LOST, _IN_REGISTER = -1, 0

Trail = list[tuple[int, Site]]
"""Each frame of a walk, innermost first: its SP, counted from the copy's start, and its rule."""


class EvalCall(NamedTuple):
    """The interpreter's loop, in a call. A place is one of SAVED_REGISTERS, or after those a slot from SP up."""

    return_address: int
    sp: int
    slots: int
    saved_at: tuple[int, ...]
    """The address of each register's value."""

    @property
    def places(self) -> int:
        return REGISTERS + self.slots

    def value(self, place: int, words: "memoryview[int]", base: int, registers: tuple[int, ...]) -> int:
        """0 if it is not in the snapshot."""
        address = self.saved_at[place] if place < REGISTERS else self.sp + _WORD * (place - REGISTERS)
        if address == _IN_REGISTER:
            return registers[place]
        index = (address - base) >> 3
        return words[index] if 0 <= index < len(words) else 0

    def values(self, words: "memoryview[int]", base: int, registers: tuple[int, ...]) -> tuple[int, ...]:
        """By place, as far as the snapshot goes."""
        first = (self.sp - base) >> 3
        saved = [self.value(place, words, base, registers) for place in range(REGISTERS)]
        return (*saved, *words[first : first + self.slots].tolist())


def eval_calls(trail: Trail, words: "memoryview[int]", base: int) -> tuple[EvalCall, ...]:
    """None at all if the loop itself was running: between calls, its variables may be anywhere."""
    calls = []
    for index in [index for index, (_, site) in enumerate(trail) if site[-1] is BYTECODE][:_MOST_CALLS]:
        sp, site = trail[index]
        if sp < _WORD:
            break
        size = trail[index + 1][0] - sp if index + 1 < len(trail) else site[1]
        saved_at = tuple(_saved_at(trail, index, register, base) for register in range(REGISTERS))
        calls.append(EvalCall(words[(sp >> 3) - 1], base + sp, min(max(size >> 3, 0), _MOST_SLOTS), saved_at))
    return tuple(calls)


def _saved_at(trail: Trail, frame: int, register: int, base: int) -> int:
    for callee in range(frame - 1, -1, -1):
        offset, cfa = trail[callee][1][4][register], trail[callee + 1][0]
        if offset is None:
            return _LOST
        if offset and cfa + offset >= 0:  # in an epilogue it has been popped, and is in the register again
            return base + cfa + offset
    return _LOST if trail[0][0] else _IN_REGISTER  # a walk that starts further up has skipped some code
