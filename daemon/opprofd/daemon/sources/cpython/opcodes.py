"""Disassembling the bytecode of another version of Python than ours, as it stands in a running job."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

_ABSOLUTE_JUMP, _RELATIVE_JUMP, _NAME, _VARIABLE = "arnv"
# From this version on, the argument's low bits are flags.
_NAME_SHIFTS = {"LOAD_GLOBAL": ((3, 11), 1), "LOAD_ATTR": ((3, 12), 1), "LOAD_SUPER_ATTR": ((3, 12), 2)}


class Instruction(NamedTuple):
    offset: int
    name: str
    """As the compiler wrote it, before it was specialised."""
    target: int | None = None
    names: tuple[int, ...] = ()
    variables: tuple[int, ...] = ()
    """These two are indices into the code's names and variables."""


def disassemble(version: tuple[int, int], bytecode: bytes) -> list[Instruction] | None:
    """None while a trace function or the JIT hides an opcode, and with it the instruction's length."""
    try:
        return list(_instructions(version, bytecode))
    except LookupError:
        return None


def _instructions(version: tuple[int, int], bytecode: bytes) -> Iterator[Instruction]:
    table, jump_unit = _table(version), 2 if version >= (3, 10) else 1
    offset = argument = 0
    while offset < len(bytecode):
        name, kind, size = table[bytecode[offset]]
        argument = (argument << 8 | bytecode[offset + 1]) & 0xFFFFFFFF
        if kind == _ABSOLUTE_JUMP:
            yield Instruction(offset, name, argument * jump_unit)
        elif kind == _RELATIVE_JUMP and name != "END_ASYNC_FOR":  # which only points at its loop
            yield Instruction(
                offset, name, offset + size + argument * jump_unit * (-1 if "BACKWARD" in name else 1)
            )
        elif kind == _NAME:
            since, shift = _NAME_SHIFTS.get(name, (version, 0))
            yield Instruction(offset, name, names=(argument >> shift if version >= since else argument,))
        elif kind == _VARIABLE and (version >= (3, 11) or "FAST" in name):
            is_pair = name.count("FAST") == 2
            yield Instruction(offset, name, variables=divmod(argument, 16) if is_pair else (argument,))
        else:
            yield Instruction(offset, name)
        offset, argument = offset + size, argument if name == "EXTENDED_ARG" else 0


@cache
def _table(version: tuple[int, int]) -> dict[int, tuple[str, str, int]]:
    """For each opcode: its instruction, the kind of its argument, and its bytes with the cache entries."""
    table, prefix = {}, "{}.{}:".format(*version)
    for name, *cells in map(str.split, Path(__file__).with_suffix(".txt").read_text().splitlines()):
        for cell in cells:
            if cell.startswith(prefix):
                _, kind, caches, opcodes = cell.split(":")
                table.update(dict.fromkeys(map(int, opcodes.split(",")), (name, kind, 2 + 2 * int(caches))))
    return table
