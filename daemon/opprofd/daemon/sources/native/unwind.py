"""From a copy of a thread's registers and stack to the labels of its frames.

Frames are followed by their unwind rules. Hand-written and generated code has none, so there the stack is
searched for a return address. Old ones lie everywhere, and one is believed only if the rules lead from it to
the thread's first function, or a long way and off the end of a full copy.
"""

from collections.abc import Iterator
from typing import NamedTuple

from opprofd.analysis.frameworks.labels import Kind, Label
from opprofd.daemon.sources.native.address_space import AddressSpace
from opprofd.daemon.sources.native.dwarf import BEHIND_BP, BP_AT_CFA, FROM_BP, FROM_SP, ROOT
from opprofd.daemon.sources.native.library import NO_RULE, Site

_WORD = 8
_SEARCH_WORDS = 256
_MOST_TRIAL_FRAMES = 600
_LARGEST_FRAME = 1 << 18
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
    cut: bool
    """The stack goes on beyond the copy."""


class Stack(NamedTuple):
    labels: tuple[Label, ...]
    """Innermost first, without immediate repeats."""
    whole: bool


def unwind(space: AddressSpace, snapshot: Snapshot) -> Stack:
    ip, base, _, stack, _ = snapshot
    words = memoryview(stack)[: len(stack) - len(stack) % _WORD].cast("Q")
    site = space.site(ip)
    if site is None and space.refresh():
        site = space.site(ip)
    site = site or NO_RULE
    labels: list[Label] = []
    end, sp, bp, frames = _walk(space, words, base, site, base, snapshot.bp, labels)
    if end in (_AT_ROOT, _OFF_THE_END):
        return Stack(tuple(labels), end == _AT_ROOT)
    if end == _NOT_CODE:
        if space.refresh(on_a_hunch=True):
            return unwind(space, snapshot)
        if _is_convincing(labels, frames):  # as at the bottom of a greenlet's stack
            return Stack(tuple(labels), False)
        # Some assembly has rules that are wrong, so only the innermost frame is sure.
        labels, sp, bp = [site[-1]] if site[-1] else [], base, snapshot.bp
    end, outer = _recover(space, words, snapshot, sp, bp) or (end, [])
    if end != _AT_ROOT and not labels and not outer and (generated := space.generated_label(ip)):
        labels = [generated]
    return Stack((*labels, *outer), end == _AT_ROOT)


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
            beyond = cfa > top and (how == FROM_SP or cfa < top + _LARGEST_FRAME)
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
    space: AddressSpace, words: "memoryview[int]", snapshot: Snapshot, sp: int, bp: int
) -> tuple[int, list[Label]] | None:
    """How the walk from the first believable return address above `sp` ended, and its labels."""
    frames_left = _MOST_TRIAL_FRAMES
    for index, caller_bp in _candidates(space, words, snapshot.sp, sp, bp):
        address = words[index]
        site = space.follows_call(address) and (space.returns.get(address) or space.return_site(address))
        if not site:
            continue
        labels: list[Label] = []
        caller_sp = snapshot.sp + (index + 1) * _WORD
        end, _, _, frames = _walk(space, words, snapshot.sp, site, caller_sp, caller_bp, labels)
        if end == _AT_ROOT or (end == _OFF_THE_END and snapshot.cut and _is_convincing(labels, frames)):
            return end, labels
        frames_left -= frames + 1
        if frames_left <= 0:
            break
    return None


def _candidates(
    space: AddressSpace, words: "memoryview[int]", base: int, sp: int, bp: int
) -> Iterator[tuple[int, int]]:
    """Where a return address may be, and what BP would be there."""
    lowest, frame = (sp - base) // _WORD, (bp - base) // _WORD
    if lowest <= frame < min(lowest + _SEARCH_WORDS, len(words) - 1):  # XLA's code keeps a frame pointer
        yield frame + 1, words[frame]
    for first in range(lowest, len(words), _SEARCH_WORDS):
        for index in space.code_pointers(words[first : first + _SEARCH_WORDS]):
            yield first + index, bp


def _is_convincing(labels: list[Label], frames: int) -> bool:
    return frames >= _CONVINCING_FRAMES and any(label.kind in _ANCHORS for label in labels)
