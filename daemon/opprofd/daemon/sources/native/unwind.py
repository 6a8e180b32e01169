"""From a copy of a thread's registers and stack to the labels of its frames.

Frames are followed by their unwind rules. Hand-written and generated code has none, so there the stack is
searched for a return address. Old ones lie everywhere, and one is believed only if the rules lead from it to
the thread's first function, or a long way and off the end of a full copy.
"""

from typing import NamedTuple

from opprofd.analysis.frameworks.labels import Kind, Label
from opprofd.daemon.sources.native.address_space import AddressSpace
from opprofd.daemon.sources.native.dwarf import BEHIND_BP, BP_AT_CFA, FROM_BP, FROM_SP, ROOT
from opprofd.daemon.sources.native.library import NO_RULE, Site
from opprofd.daemon.sources.native.standalone.protocol import STACK_BYTES

_WORD = 8
_SEARCH_WORDS = 256
_MOST_CANDIDATES = 96
_CONVINCING_FRAMES = 6
_ANCHORS = (Kind.BYTECODE, Kind.AREA, Kind.OPERATOR)

# How a walk ended.
_AT_ROOT, _OFF_THE_END, _NO_WAY_ON, _NOT_CODE = range(4)


class Snapshot(NamedTuple):
    ip: int
    sp: int
    bp: int
    stack: bytes
    """From `sp` upwards."""


class Stack(NamedTuple):
    labels: tuple[Label, ...]
    """Innermost first, without immediate repeats."""
    whole: bool


def unwind(space: AddressSpace, snapshot: Snapshot) -> Stack:
    ip, base, bp, stack = snapshot
    words = memoryview(stack)[: len(stack) - len(stack) % _WORD].cast("Q")
    site = space.site(ip)
    if site is None and space.refresh():
        site = space.site(ip)
    labels: list[Label] = []
    end, sp, bp, _ = _walk(space, words, base, site or NO_RULE, base, bp, labels)
    if end == _NOT_CODE and space.refresh():
        return unwind(space, snapshot)
    if end in (_NO_WAY_ON, _NOT_CODE):
        end = _recover(space, words, base, sp, bp, labels)
    return Stack(tuple(labels), end == _AT_ROOT)


def _walk(
    space: AddressSpace,
    words: "memoryview[int]",
    base: int,
    site: Site,
    sp: int,
    bp: int,
    labels: list[Label],
) -> tuple[int, int, int, int]:
    """Adds to `labels`. Returns how it ended, the last good SP and BP, and the number of frames."""
    known, top = space.returns.get, base + len(words) * _WORD
    last, frames = None, 0
    while True:
        how, offset, bp_how, bp_offset, label = site
        if label is not None and label != last:
            labels.append(last := label)
        if how == FROM_SP:
            cfa = sp + offset
        elif how == FROM_BP:
            cfa = bp + offset
        elif how == BEHIND_BP and sp <= bp + offset < top:
            cfa = words[(bp + offset - base) >> 3]
        else:
            return _AT_ROOT if how == ROOT else _NO_WAY_ON, sp, bp, frames
        if not sp + _WORD <= cfa <= top:
            # BP may hold anything after code without rules, so it has to point near the stack.
            beyond = cfa > top and (how == FROM_SP or cfa < top + 8 * STACK_BYTES)
            return _OFF_THE_END if beyond else _NO_WAY_ON, sp, bp, frames
        address = words[((cfa - base) >> 3) - 1]
        caller = known(address) or space.return_site(address)
        if caller is None:
            return _NOT_CODE, sp, bp, frames
        if bp_how:
            saved = (cfa if bp_how == BP_AT_CFA else bp) + bp_offset
            if base <= saved < top:  # in an epilogue it has been popped, and is in the register again
                bp = words[(saved - base) >> 3]
        site, sp = caller, cfa
        frames += 1


def _recover(
    space: AddressSpace, words: "memoryview[int]", base: int, sp: int, bp: int, labels: list[Label]
) -> int:
    copy_is_full = len(words) * _WORD >= STACK_BYTES
    tried = 0
    for first in range((sp - base) // _WORD, len(words), _SEARCH_WORDS):
        for index in space.code_pointers(words[first : first + _SEARCH_WORDS]):
            address = words[first + index]
            site = space.follows_call(address) and (space.returns.get(address) or space.return_site(address))
            if not site:
                continue
            found: list[Label] = []
            end, _, _, frames = _walk(space, words, base, site, base + (first + index + 1) * _WORD, bp, found)
            if end == _AT_ROOT or (
                end == _OFF_THE_END
                and copy_is_full
                and frames >= _CONVINCING_FRAMES
                and any(label.kind in _ANCHORS for label in found)
            ):
                labels += found
                return end
            tried += 1
            if tried == _MOST_CANDIDATES:
                return _NO_WAY_ON
    return _NO_WAY_ON
