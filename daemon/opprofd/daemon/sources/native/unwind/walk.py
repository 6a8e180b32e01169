"""From a copy of a thread's registers and stack to the labels of its frames.

Frames are followed by their unwind rules. Hand-written and generated code has none, so there the stack is
searched for a return address. Old ones lie everywhere, and one is believed only if the rules lead from it to
the thread's first function, or a long way and off the end of a full copy.
"""

from collections.abc import Iterator
from typing import NamedTuple

from opprofd.analysis.classify.frameworks.runtimes import BYTECODE
from opprofd.analysis.classify.labels import Label, LabelKind
from opprofd.daemon.sources.native.unwind.address_space import AddressSpace
from opprofd.daemon.sources.native.unwind.dwarf import BEHIND_BP, BP_AT_BP, BP_AT_CFA, FROM_BP, FROM_SP, ROOT
from opprofd.daemon.sources.native.unwind.eval_calls import EvalCall, Trail, eval_calls
from opprofd.daemon.sources.native.unwind.library import NO_RULE, Site

_WORD = 8
_SEARCH_WORDS = 256
_MOST_TRIAL_FRAMES = 600
_LARGEST_FRAME = 1 << 18
_CONVINCING_FRAMES = 6
_SAVED_REGISTERS = 6
_ANCHORS = (LabelKind.BYTECODE, LabelKind.AREA, LabelKind.OPERATOR)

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
    registers: tuple[int, ...] = (0,) * _SAVED_REGISTERS
    """The callee-saved ones, as in SAVED_REGISTERS."""


class NativeStack(NamedTuple):
    labels: tuple[Label, ...]
    """Innermost first, without immediate repeats."""
    whole: bool
    calls: tuple[EvalCall, ...] = ()
    """Those of the interpreter's loop, innermost first and with none left out."""


def unwind(space: AddressSpace, snapshot: Snapshot) -> NativeStack:
    ip, base, first_bp, stack, _, _ = snapshot
    words = memoryview(stack)[: len(stack) - len(stack) % _WORD].cast("Q")
    site = space.site(ip)
    if site is None and space.refresh():
        site = space.site(ip)
    site = site or NO_RULE
    labels: list[Label] = []
    trail: Trail = []
    end, sp, bp = _walk(space, words, base, site, 0, first_bp - base, labels, trail)
    calls = eval_calls(trail, words, base)
    if end in (_AT_ROOT, _OFF_THE_END):
        return NativeStack(tuple(labels), end == _AT_ROOT, calls)
    if end == _NOT_CODE:
        if space.refresh(speculative=True):
            return unwind(space, snapshot)
        if _is_convincing(labels, trail):  # as at the bottom of a greenlet's stack
            return NativeStack(tuple(labels), False, calls)
        # Some assembly has rules that are wrong, so only the innermost frame is sure.
        labels, sp, bp, calls = [site[-1]] if site[-1] else [], 0, first_bp - base, ()
    end, outer, trail = _recover(space, words, snapshot, sp, bp) or (end, [], [])
    if BYTECODE not in labels:
        calls = eval_calls(trail, words, base)
    if end != _AT_ROOT and not labels and not outer and (generated := space.generated_label(ip)):
        labels = [generated]
    return NativeStack((*labels, *outer), end == _AT_ROOT, calls)


def _walk(
    space: AddressSpace,
    words: "memoryview[int]",
    base: int,
    site: Site,
    sp: int,
    bp: int,
    labels: list[Label],
    trail: Trail,
) -> tuple[int, int, int]:
    """Adds to `labels` and `trail`. Returns how it ended, and SP and BP where there was no way on.

    Both registers count from `base`, since Python is much quicker with small numbers. Most frames save BP and few
    use it, so it is fetched only then.
    """
    known, top = space.returns.get, len(words) * _WORD
    last, bp_saved_at = None, -1
    while True:
        how, offset, bp_how, bp_offset, _, label = site
        trail.append((sp, site))
        if label is not last and label is not None and label != last:
            labels.append(last := label)
        if how == FROM_SP and offset >= _WORD and bp_how != BP_AT_BP:
            sp += offset
            if sp > top:
                return _OFF_THE_END, sp, bp
        else:
            if bp_saved_at >= 0:
                bp, bp_saved_at = words[bp_saved_at >> 3] - base, -1
            if how == FROM_BP:
                cfa = bp + offset
            elif how == BEHIND_BP and sp <= bp + offset < top:
                cfa = words[(bp + offset) >> 3] - base
            elif how == FROM_SP:
                cfa = sp + offset
            else:
                return _AT_ROOT if how == ROOT else _NO_WAY_ON, sp, bp
            if not sp + _WORD <= cfa <= top:
                # BP may hold anything after code without rules, so it has to point near the stack.
                return _OFF_THE_END if top < cfa < top + _LARGEST_FRAME else _NO_WAY_ON, sp, bp
            sp = cfa
        address = words[(sp >> 3) - 1]
        caller = known(address) or space.return_site(address)
        if caller is None:
            return _NOT_CODE, sp, bp
        if bp_how:
            saved_at = (sp if bp_how == BP_AT_CFA else bp) + bp_offset
            if 0 <= saved_at < top:  # in an epilogue it has been popped, and is in the register again
                bp_saved_at = saved_at
        site = caller


def _recover(
    space: AddressSpace, words: "memoryview[int]", snapshot: Snapshot, sp: int, bp: int
) -> tuple[int, list[Label], Trail] | None:
    """How the walk from the first believable return address above `sp` ended, and what it found."""
    frames_left, base = _MOST_TRIAL_FRAMES, snapshot.sp
    for index, site, caller_bp in _candidates(space, words, base, sp, bp):
        labels: list[Label] = []
        trail: Trail = []
        end, _, _ = _walk(space, words, base, site, (index + 1) * _WORD, caller_bp, labels, trail)
        if end == _AT_ROOT or (end == _OFF_THE_END and snapshot.cut and _is_convincing(labels, trail)):
            return end, labels, trail
        frames_left -= len(trail)
        if frames_left <= 0:
            break
    return None


def _candidates(
    space: AddressSpace, words: "memoryview[int]", base: int, sp: int, bp: int
) -> Iterator[tuple[int, Site, int]]:
    """Where a return address may be, where it leads, and what BP would be there."""
    first, frame = sp // _WORD, bp // _WORD
    is_near = first <= frame < min(first + _SEARCH_WORDS, len(words) - 1)
    if is_near and (site := space.site_after_call(words[frame + 1])):  # XLA's code keeps a frame pointer
        yield frame + 1, site, words[frame] - base
    size, bp_is_usable = _SEARCH_WORDS, -_LARGEST_FRAME < bp < len(words) * _WORD + _LARGEST_FRAME
    while first < len(words):
        for index in space.code_pointers(words[first : first + size]):
            site = space.site_after_call(words[first + index])
            if site and (bp_is_usable or site[0] != FROM_BP):
                yield first + index, site, bp
            # Further off, inside a large frame, an old pair of words could well lead to the root.
            if site and not bp_is_usable and size == _SEARCH_WORDS:
                for saved_bp in _saved_frame_pointers(words, base, first + index):
                    yield first + index, site, saved_bp
        first, size = first + size, 2 * size


def _saved_frame_pointers(words: "memoryview[int]", base: int, return_index: int) -> list[int]:
    """Code that takes BP for its own use, as Xbyak's does, has pushed it among the first few registers."""
    pushed = (word - base for word in words[max(return_index - _SAVED_REGISTERS, 0) : return_index])
    return sorted({bp for bp in pushed if return_index * _WORD < bp < len(words) * _WORD})


def _is_convincing(labels: list[Label], trail: Trail) -> bool:
    return len(trail) > _CONVINCING_FRAMES and any(label.kind in _ANCHORS for label in labels)
