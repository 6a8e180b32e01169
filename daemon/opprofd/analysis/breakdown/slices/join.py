"""Finding the whole stacks of which a native sample showed some frames.

From Python 3.11 on, a call between Python functions leaves no C frame. So a sample shows the innermost frame and
those that called through C, and the user's line may be hidden between them.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from opprofd.analysis.breakdown.model import shared_out
from opprofd.analysis.breakdown.thread import ThreadEvidence
from opprofd.analysis.classify.user_code import is_user_file
from opprofd.analysis.window.stacks import Frame, Stack
from opprofd.common.grouping import group_by

_SHOW_EVERY_FRAME = ("3.8", "3.9", "3.10")
_SURE_SAMPLES = 3  # with fewer, py-spy may well have missed another caller


class Match(NamedTuple):
    shares: dict[Stack, float]
    """They sum to 1."""
    has_line: bool
    estimated: bool


class _Call(NamedTuple):
    """What is asked of one of py-spy's stacks again and again. Looking up a deep stack is slow."""

    stack: Stack
    visible_depths: list[int]
    wall_ns: float
    line: Frame | None
    line_depth: int


class Join:
    def __init__(self, thread: ThreadEvidence, samples: Iterable[Stack]) -> None:
        """`samples` are all the stacks that will be matched."""
        self._thread = thread
        version = ".".join(thread.window.process.python_version.split(".")[:2])
        self._shows_all = version in _SHOW_EVERY_FRAME
        self._callees: dict[Frame, set[tuple[str, str]]] = defaultdict(set)
        """The lines that call through C, and the functions that samples showed next."""
        for caller, callee in {pair for stack in samples for pair in pairwise(stack)}:
            self._callees[caller].add((callee.file, callee.function))
        self._depths = {stack: self._visible_depths(stack) for stack in thread.wall_ns if stack}
        self._by_callers = group_by(self._depths, self._visible_callers)
        """py-spy's stacks, by the callers that a sample would show: all that go through C."""
        self._by_function: dict[tuple[str, str], dict[Stack, list[Stack]]] = defaultdict(dict)
        for callers, stacks in self._by_callers.items():
            for stack in stacks:
                self._by_function[stack[-1].file, stack[-1].function].setdefault(callers, []).append(stack)
        self._matches: dict[Stack, Match] = {}
        self._callers: dict[Stack, tuple[Stack, bool]] = {}

    def match(self, seen: Stack) -> Match:
        if seen not in self._matches:
            self._matches[seen] = self._match(seen)
        return self._matches[seen]

    def _match(self, seen: Stack) -> Match:
        """A function has much the same callers at each of its lines, so py-spy need not have seen this line."""
        thread, inner, callers = self._thread, seen[-1], seen[:-1]
        proven = is_user_file(inner.file) or (self._shows_all and thread.place(seen).line is not None)
        groups = self._by_function[inner.file, inner.function].items()
        fitting = [stack for shown, stacks in groups if _ends_with(shown, callers) for stack in stacks]
        weights: dict[Stack, float] = defaultdict(float)
        for stack in [stack for stack in fitting if stack[-1].line == inner.line] or fitting:
            weights[stack if stack[-1].line == inner.line else (*stack[:-1], inner)] += thread.wall_ns[stack]
        if shares := shared_out(1, weights):
            is_sure = sum(weights.values()) > (_SURE_SAMPLES - 0.5) * thread.period_ns
            is_one = len({thread.place(stack).line for stack in shares}) == 1
            return Match(shares, True, not proven and not (is_sure and is_one))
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
        for shown, count, calls in self._calls.get(callers[-1], ()) if callers else ():
            if not _ends_with(shown[:count], callers):
                continue
            for stack, depths, wall_ns, line, line_depth in calls:
                ways[stack[: depths[count - 1]]] += wall_ns
                lines.add(line if line_depth <= depths[count - 1] else None)
        if not ways:
            return callers, False
        return max(ways, key=lambda way: (ways[way], way)), len(lines) == 1 and None not in lines

    @cached_property
    def _calls(self) -> dict[Frame, list[tuple[Stack, int, list[_Call]]]]:
        """For each visible caller, the lists of callers that hold it, how far in, and their stacks."""
        calls = defaultdict(list)
        for shown, stacks in self._by_callers.items():
            own = list(map(self._call, stacks))
            for count, frame in enumerate(shown, 1):
                calls[frame].append((shown, count, own))
        return calls

    def _call(self, stack: Stack) -> _Call:
        line = self._thread.place(stack).line
        line_depth = len(stack) - stack[::-1].index(line) if line in stack else 0
        return _Call(stack, self._depths[stack], self._thread.wall_ns[stack], line, line_depth)

    def _visible_callers(self, stack: Stack) -> Stack:
        return tuple(stack[depth - 1] for depth in self._depths[stack])

    def _visible_depths(self, stack: Stack) -> list[int]:
        """A line such as `self.attend(self.norm(x))` calls one function through C and the other not.

        So a line is passed over if samples show the function that comes next under a line further out instead.
        """
        left = [depth for depth, frame in enumerate(stack[:-1], 1) if frame in self._callees]
        depths, callee = [], stack[-1]
        while left:
            function = callee.file, callee.function
            fitting = (
                at for at in reversed(range(len(left))) if function in self._callees[stack[left[at] - 1]]
            )
            at = next(fitting, len(left) - 1)
            depths.append(left[at])
            callee = stack[left[at] - 1]
            del left[at:]
        return depths[::-1]


def _ends_with(shown: Stack, callers: Stack) -> bool:
    """A sample may stop short of the outermost frames."""
    return not callers or (bool(shown) and shown[-1] == callers[-1] and shown[-len(callers) :] == callers)
