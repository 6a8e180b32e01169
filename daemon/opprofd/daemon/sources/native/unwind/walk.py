"""From a copy of a thread's registers and stack to the labels of its frames.

Frames are followed by their unwind rules. Hand-written and generated code has none, so there the stack is
searched for a return address. Old ones lie everywhere, and one is believed only if the rules lead from it to
the thread's first function, or a long way and off the end of a full copy.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from opprofd.analysis.classify.frameworks.runtimes import BYTECODE
from opprofd.analysis.classify.labels import Label, LabelKind
from opprofd.daemon.sources.native.unwind.address_space import AddressSpace
from opprofd.daemon.sources.native.unwind.dwarf import BEHIND_BP, BP_AT_BP, BP_AT_CFA, FROM_BP, FROM_SP, ROOT
from opprofd.daemon.sources.native.unwind.eval_calls import EvalCall, Trail, eval_calls
from opprofd.daemon.sources.native.unwind.library import NO_RULE, Site
from opprofd.daemon.sources.native.unwind.tails import Tail, TailKey, pick

_WORD = 8
_SEARCH_WORDS = 256
_MOST_TRIAL_FRAMES = 600
_LARGEST_FRAME = 1 << 18
_CONVINCING_FRAMES = 6
_SAVED_REGISTERS = 6
_ANCHORS = (LabelKind.BYTECODE, LabelKind.AREA, LabelKind.OPERATOR)
_TAIL_STARTS = frozenset((LabelKind.BYTECODE, LabelKind.OPERATOR))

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


class _Walk(NamedTuple):
    end: int
    labels: tuple[Label, ...] = ()
    calls: tuple[EvalCall, ...] = ()
    frames: int = 0
    sp: int = 0
    bp: int = 0
    """With `sp`, where there was no way on."""

    def is_convincing(self) -> bool:
        return self.frames >= _CONVINCING_FRAMES and any(label.kind in _ANCHORS for label in self.labels)


def unwind(space: AddressSpace, snapshot: Snapshot) -> NativeStack:
    ip, base, first_bp, stack, _, _ = snapshot
    words = memoryview(stack)[: len(stack) - len(stack) % _WORD].cast("Q")
    site = space.site(ip)
    if site is None and space.refresh():
        site = space.site(ip)
    site = site or NO_RULE
    inner = _walk(space, words, base, site, 0, first_bp - base)
    if inner.end in (_AT_ROOT, _OFF_THE_END):
        return NativeStack(inner.labels, inner.end == _AT_ROOT, inner.calls)
    if inner.end == _NOT_CODE:
        if space.refresh(speculative=True):
            return unwind(space, snapshot)
        if inner.is_convincing():  # as at the bottom of a greenlet's stack
            return NativeStack(inner.labels, False, inner.calls)
        # Some assembly has rules that are wrong, so only the innermost frame is sure.
        inner = _Walk(_NOT_CODE, (site[-1],) if site[-1] else (), bp=first_bp - base)
    outer = _recover(space, words, snapshot, inner.sp, inner.bp) or _Walk(inner.end)
    labels = inner.labels + outer.labels
    if outer.end != _AT_ROOT and not labels and (generated := space.generated_label(ip)):
        labels = (generated,)
    return NativeStack(
        labels, outer.end == _AT_ROOT, inner.calls if BYTECODE in inner.labels else outer.calls
    )


def _walk(space: AddressSpace, words: "memoryview[int]", base: int, site: Site, sp: int, bp: int) -> _Walk:
    """Both registers count from `base`, since Python is much quicker with small numbers.

    Most frames save BP and few use it, so it is fetched only then.
    """
    known, top = space.returns.get, len(words) * _WORD
    last, bp_saved_at, tail = None, -1, None
    labels: list[Label] = []
    trail: Trail = []
    # The first operator and the first call of the interpreter that have no tail yet, and how far in they are.
    unknown: dict[LabelKind, tuple[TailKey, int, int]] = {}
    while True:
        how, offset, bp_how, bp_offset, _, label = site
        trail.append((sp, site))
        if label is not last and label is not None and label != last:
            labels.append(last := label)
            if label[0] in _TAIL_STARTS and sp:
                key = words[(sp >> 3) - 1], base + sp, base + top
                if tail := space.tails.find(key, words):
                    end = _AT_ROOT if tail.whole else _OFF_THE_END
                    break
                unknown.setdefault(label[0], (key, len(trail), len(labels)))
        if how == FROM_SP and offset >= _WORD and bp_how != BP_AT_BP:
            sp += offset
            if sp > top:
                end = _OFF_THE_END
                break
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
                end = _AT_ROOT if how == ROOT else _NO_WAY_ON
                break
            if not sp + _WORD <= cfa <= top:
                # BP may hold anything after code without rules, so it has to point near the stack.
                end = _OFF_THE_END if top < cfa < top + _LARGEST_FRAME else _NO_WAY_ON
                break
            sp = cfa
        address = words[(sp >> 3) - 1]
        caller = known(address) or space.return_site(address)
        if caller is None:
            end = _NOT_CODE
            break
        if bp_how:
            saved_at = (sp if bp_how == BP_AT_CFA else bp) + bp_offset
            if 0 <= saved_at < top:  # in an epilogue it has been popped, and is in the register again
                bp_saved_at = saved_at
        site = caller
    if tail is None:
        walk = _Walk(end, tuple(labels), eval_calls(trail, words, base), len(trail) - 1, sp, bp)
    else:
        after = top + _WORD * (int(tail.indices[0]) + 1)
        calls = eval_calls([*trail, (after, NO_RULE)], words, base)
        # If the loop itself was running, the innermost call is missing, and so the others are of no use.
        calls += tail.calls if trail[0][0] or trail[0][1][-1] is not BYTECODE else ()
        walk = _Walk(end, (*labels, *tail.labels), calls, len(trail) - 1 + len(tail.indices))
    if end in (_AT_ROOT, _OFF_THE_END) and (walk.calls or BYTECODE not in walk.labels):
        for key, frames, labelled in unknown.values():
            _remember(space, words, key, trail[frames:], tail, walk._replace(labels=walk.labels[labelled:]))
    return walk


def _remember(
    space: AddressSpace, words: "memoryview[int]", key: TailKey, trail: Trail, tail: Tail | None, walk: _Walk
) -> None:
    """`trail`, `tail` and the walk's labels are what came after the frame of `key`."""
    sp = key[1]
    calls = tuple(call for call in walk.calls if call.sp > sp)
    if trail and not (
        calls and min(calls[0].saved_at) < sp
    ):  # no register may depend on the frames further in
        indices = np.array([(frame_sp >> 3) - 1 - len(words) for frame_sp, _ in trail], np.intp)
        if tail is not None:
            indices = np.concatenate((indices, tail.indices))
        space.tails.add(key, Tail(indices, pick(words, indices), walk.labels, calls, walk.end == _AT_ROOT))


def _recover(
    space: AddressSpace, words: "memoryview[int]", snapshot: Snapshot, sp: int, bp: int
) -> _Walk | None:
    """The walk from the first believable return address above `sp`."""
    frames_left, base = _MOST_TRIAL_FRAMES, snapshot.sp
    for index, site, caller_bp in _candidates(space, words, base, sp, bp):
        walk = _walk(space, words, base, site, (index + 1) * _WORD, caller_bp)
        if walk.end == _AT_ROOT or (walk.end == _OFF_THE_END and snapshot.cut and walk.is_convincing()):
            return walk
        frames_left -= walk.frames + 1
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
