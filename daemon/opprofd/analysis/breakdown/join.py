"""Finding the whole stacks of which a native sample showed some frames.

From Python 3.11 on, a call between Python functions leaves no C frame. So a sample shows the innermost frame and
those that called through C, and the user's line may be hidden between them.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from opprofd.analysis.breakdown.model import shared_out
from opprofd.analysis.classify.user_code import is_user_file, user_frame, user_frames
from opprofd.analysis.window.stacks import Frame, Stack
from opprofd.common.grouping import group_by

_SHOW_EVERY_FRAME = ("3.8", "3.9", "3.10")
_SURE_SAMPLES = 3  # with fewer, py-spy may well have missed another caller


class Match(NamedTuple):
    shares: dict[Stack, float]
    """They sum to 1."""
    has_line: bool
    estimated: bool


class Join:
    def __init__(
        self, wall_ns: Mapping[Stack, float], period_ns: float, samples: Iterable[Stack], python_version: str
    ) -> None:
        """`wall_ns` is py-spy's, and `samples` are all the stacks that will be matched."""
        self._wall_ns, self._period_ns = wall_ns, period_ns
        self._shows_all = ".".join(python_version.split(".")[:2]) in _SHOW_EVERY_FRAME
        self._through_c = {frame for stack in samples for frame in stack[:-1]}
        self._by_function = group_by(
            filter(None, wall_ns), lambda stack: (stack[-1].file, stack[-1].function)
        )
        self._by_caller: dict[Frame, list[Stack]] = defaultdict(list)
        for stack in wall_ns if self._through_c else ():
            for frame in self._through_c.intersection(stack[:-1]):
                self._by_caller[frame].append(stack)
        self._matches: dict[Stack, Match] = {}
        self._callers: dict[Stack, tuple[Stack, bool]] = {}

    def match(self, seen: Stack) -> Match:
        if seen not in self._matches:
            self._matches[seen] = self._match(seen)
        return self._matches[seen]

    def _match(self, seen: Stack) -> Match:
        """A function has much the same callers at each of its lines, so py-spy need not have seen this line."""
        inner, callers = seen[-1], seen[:-1]
        proven = is_user_file(inner.file) or (self._shows_all and user_frame(seen) is not None)
        same_function = self._by_function.get((inner.file, inner.function), [])
        fitting = [stack for stack in same_function if self._would_show(stack[:-1], callers)]
        weights: dict[Stack, float] = defaultdict(float)
        for stack in [stack for stack in fitting if stack[-1] == inner] or fitting:
            weights[(*stack[:-1], inner)] += self._wall_ns[stack]
        if shares := shared_out(1, weights):
            is_sure = sum(weights.values()) > (_SURE_SAMPLES - 0.5) * self._period_ns
            return Match(
                shares, True, not proven and not (is_sure and len(set(map(user_frame, shares))) == 1)
            )
        if callers not in self._callers:
            self._callers[callers] = self._whole_callers(callers)
        whole, holds_line = self._callers[callers]
        return Match({(*whole, inner): 1}, proven or holds_line, holds_line and not proven)

    def _whole_callers(self, callers: Stack) -> tuple[Stack, bool]:
        """Where py-spy never saw the function: the likeliest way to its last visible caller, which has the phase.

        That holds the user's line too if all ways have the same, and no code of the user's was seen further in.
        """
        ways: dict[Stack, float] = defaultdict(float)
        lines = set()
        for stack in self._by_caller.get(callers[-1], ()) if callers else ():
            for depth, frame in enumerate(stack[:-1], 1):
                if frame == callers[-1] and self._would_show(stack[:depth], callers):
                    ways[stack[:depth]] += self._wall_ns[stack]
                    own = user_frames(stack)
                    lines.add(own[-1] if own and own[-1] not in stack[depth:] else None)
        if not ways:
            return callers, False
        return max(sorted(ways), key=ways.__getitem__), len(lines) == 1 and None not in lines

    def _would_show(self, whole: Stack, callers: Stack) -> bool:
        """A sample leaves out no caller that goes through C, but it may stop short of the outermost ones."""
        return not callers or tuple(filter(self._through_c.__contains__, whole))[-len(callers) :] == callers
