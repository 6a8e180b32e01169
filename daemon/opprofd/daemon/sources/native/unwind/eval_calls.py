"""The C frames of the interpreter's loop in a snapshot, and where their variables are.

Across a call, a function keeps each variable in a callee-saved register or in a slot of its frame. A register's
value is on the stack if one of the callees saved it, and otherwise still in the register.
"""

from typing import NamedTuple

from opprofd.analysis.classify.frameworks.runtimes import BYTECODE
from opprofd.daemon.sources.native.unwind.dwarf import FROM_SP, NOTHING_SAVED, SAVED_REGISTERS
from opprofd.daemon.sources.native.unwind.library import Site

REGISTERS = len(SAVED_REGISTERS)
_WORD = 8
_MOST_SLOTS = 128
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
    for index in [index for index, (_, site) in enumerate(trail) if site[-1] is BYTECODE]:
        sp, site = trail[index]
        if sp < _WORD:
            break
        if index + 1 < len(trail):
            size = trail[index + 1][0] - sp
        else:
            size = site[1] if site[0] == FROM_SP else _MOST_SLOTS * _WORD
        saved_at = _saved_at(trail, index, base)
        calls.append(EvalCall(words[(sp >> 3) - 1], base + sp, min(max(size >> 3, 0), _MOST_SLOTS), saved_at))
    return tuple(calls)


def _saved_at(trail: Trail, frame: int, base: int) -> tuple[int, ...]:
    found = [
        _LOST if trail[0][0] else _IN_REGISTER
    ] * REGISTERS  # a walk from further up has skipped some code
    wanted = list(range(REGISTERS))
    while wanted and frame:
        cfa, saves = trail[frame][0], trail[frame - 1][1][4]
        frame -= 1
        for register in wanted.copy() if saves != NOTHING_SAVED else ():
            offset = saves[register]
            # In an epilogue it has been popped, and is in the register again.
            if offset is None or (offset and cfa + offset >= 0):
                found[register] = _LOST if offset is None else base + cfa + offset
                wanted.remove(register)
    return tuple(found)
