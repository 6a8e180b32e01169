"""Finding the garbage collector and the wait for the GIL in an interpreter that has been stripped.

Neither function is exported, but each does something that no other does. The collector prints a message
under gc.DEBUG_STATS, and `take_gil` is what the exported PyEval_RestoreThread exists to call.
"""

import re
import struct
from collections import Counter
from collections.abc import Iterator

from opprofd.daemon.sources.native.dwarf import FROM_SP, Rule
from opprofd.daemon.sources.native.eh_frame import EhFrame, Function
from opprofd.daemon.sources.native.elf import PF_X, ElfFile

_COLLECTOR_MESSAGE = b"gc: collecting generation %"
_LEA_RDI = re.compile(rb"\x48\x8d\x3d(?=(.{4}))", re.DOTALL)  # lea rdi, [rip + rel32]
_MOV_EDI = b"\xbf"  # mov edi, imm32, where the executable has a fixed address
_JUMP = re.compile(rb"\xe9(?=(.{4}))", re.DOTALL)
_CALL_OR_JUMP = re.compile(rb"[\xe8\xe9](?=(.{4}))", re.DOTALL)
_REL32 = struct.Struct("<i")
_AT_ENTRY = Rule(FROM_SP, 8)
_MOST_USES = 8
_LONGEST_FUNCTION = 1 << 14
_LONGEST_WRAPPER = 64


def find_collector(elf: ElfFile, frames: EhFrame) -> set[int]:
    """The starts of the collector's main function and of the parts that the compiler moved out of it."""
    starts = set()
    for use in _uses(elf, _COLLECTOR_MESSAGE)[:_MOST_USES]:
        function = frames.function_at(use)
        if function is None:
            continue
        starts.add(function.start)
        if function.rules[0] != _AT_ENTRY:  # a cold part, which jumps back into the function proper
            owners = Counter(other.start for _, other in _branches(elf, frames, function, _JUMP))
            starts.update(start for start, _ in owners.most_common(1))
    return starts


def find_gil_wait(elf: ElfFile, frames: EhFrame, restore_thread: int) -> set[int]:
    """The start of the one function that PyEval_RestoreThread calls, if it is that simple."""
    function = frames.function_at(restore_thread)
    if function is None or function.end - function.start > _LONGEST_WRAPPER:
        return set()
    callees = {
        other.start
        for target, other in _branches(elf, frames, function, _CALL_OR_JUMP)
        if target == other.start and other.rules[0] == _AT_ENTRY
    }
    return callees if len(callees) == 1 else set()


def _uses(elf: ElfFile, text: bytes) -> list[int]:
    """The instructions that pass the string that begins with `text` as a first argument."""
    found = ((load, elf.read(load.offset, load.size).find(text)) for load in elf.loads[:_MOST_USES])
    address = next((load.address + offset for load, offset in found if offset >= 0), None)
    if address is None or address >> 32:
        return []
    uses = []
    for load in elf.loads[:_MOST_USES]:
        code = elf.read(load.offset, load.size) if load.flags & PF_X else b""
        uses += [place for place, target in _relative(_LEA_RDI, code, load.address) if target == address]
        absolute = re.escape(_MOV_EDI + address.to_bytes(4, "little"))
        uses += [load.address + match.start() for match in re.finditer(absolute, code)]
    return uses


def _branches(
    elf: ElfFile, frames: EhFrame, function: Function, pattern: re.Pattern[bytes]
) -> Iterator[tuple[int, Function]]:
    """Where `function` branches to in other functions. Bytes that only look like a branch point nowhere."""
    code = elf.read_at(function.start, min(function.end - function.start, _LONGEST_FUNCTION))
    for _, target in _relative(pattern, code, function.start):
        if not function.start <= target < function.end and (other := frames.function_at(target)):
            yield target, other


def _relative(pattern: re.Pattern[bytes], code: bytes, address: int) -> Iterator[tuple[int, int]]:
    for match in pattern.finditer(code):
        yield address + match.start(), address + match.end(1) + _REL32.unpack(match[1])[0]
