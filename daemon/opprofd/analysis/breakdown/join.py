"""Finding the whole stacks of which a native sample showed some frames."""

from collections.abc import Mapping
from typing import NamedTuple

from opprofd.analysis.breakdown.model import shared_out
from opprofd.analysis.classify.user_code import is_user_file, user_frame
from opprofd.analysis.window.stacks import Frame, Stack
from opprofd.common.grouping import group_by

_SHOW_EVERY_FRAME = ("3.8", "3.9", "3.10")  # later, calls between Python functions leave no C frame


class Match(NamedTuple):
    shares: dict[Stack, float]
    """They sum to 1."""
    has_line: bool
    estimated: bool


class Join:
    def __init__(self, wall_ns: Mapping[Stack, float], python_version: str) -> None:
        self._wall_ns = wall_ns
        self._by_function = group_by(filter(None, wall_ns), lambda stack: _function(stack[-1]))
        self._matches: dict[Stack, Match] = {}
        self._shows_all = ".".join(python_version.split(".")[:2]) in _SHOW_EVERY_FRAME

    def match(self, seen: Stack) -> Match:
        if seen not in self._matches:
            self._matches[seen] = self._match(seen)
        return self._matches[seen]

    def _match(self, seen: Stack) -> Match:
        """A function has the same callers at each of its lines, so py-spy need not have seen this line."""
        proven = is_user_file(seen[-1].file) or (self._shows_all and user_frame(seen) is not None)
        fitting = [stack for stack in self._by_function.get(_function(seen[-1]), ()) if _holds(stack, seen)]
        weights: dict[Stack, float] = {}
        for stack in [stack for stack in fitting if stack[-1].line == seen[-1].line] or fitting:
            whole = (*stack[:-1], seen[-1])
            weights[whole] = weights.get(whole, 0) + self._wall_ns[stack]
        if not (shares := shared_out(1, weights)):
            return Match({seen: 1}, proven, False)
        return Match(shares, True, len(shares) > 1 and len(set(map(user_frame, shares))) > 1)


def _function(frame: Frame) -> tuple[str, str]:
    return frame.file, frame.function.rpartition(".")[2]


def _holds(stack: Stack, seen: Stack) -> bool:
    callers = iter(stack[:-1])
    return all(
        any(one.line == frame.line and one.file == frame.file for one in callers) for frame in seen[:-1]
    )
