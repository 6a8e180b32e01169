"""The flame graph's data: one tree of the prefixes of all stacks, in flat arrays, and times at its nodes."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

from opprofd.analysis.classify.user_code import is_user_file, user_frame
from opprofd.analysis.exports.weights import (
    KERNEL_FILE,
    OPERATOR_FILE,
    REMARK_FILE,
    WAIT_FILE,
    Measure,
    Owner,
)
from opprofd.analysis.window import OTHER
from opprofd.analysis.window.stacks import Frame, Stack
from opprofd.analysis.window.wording import file_label
from opprofd.common.text import printable

_OTHER = Frame(OTHER, REMARK_FILE, 0)
_NS_A_MICROSECOND = 1000


class Stacks(NamedTuple):
    measure: str
    owner: Owner
    node_steps: tuple[int, ...]
    """Each node's distance from the one before, which is short to write."""
    microseconds: tuple[int, ...]


class Tree:
    """Node 0 is the empty stack, and each other node is an earlier one and one more frame."""

    def __init__(self) -> None:
        self._frames: dict[Frame, int] = {}
        self._parents_back = [0]
        """How many nodes back the parent is: mostly 1, which is short to write."""
        self._node_frames = [0]
        self._children: dict[tuple[int, Frame], int] = {}
        self._nodes: dict[Stack, int] = {}

    def stacks(self, measures: Mapping[str, Measure], most_rows: int) -> Iterator[Stacks]:
        for name, measure in measures.items():
            for owner, times in measure.items():
                rows = sorted((self._node(stack), ns) for stack, ns in _cut(times, most_rows).items())
                steps = tuple(node - before for before, node in pairwise([0, *(node for node, _ in rows)]))
                yield Stacks(
                    name, owner, steps, tuple(max(round(ns / _NS_A_MICROSECOND), 1) for _, ns in rows)
                )

    def data(self, more_files: set[str]) -> dict[str, Any]:
        named = sorted({frame.file for frame in self._frames} | more_files)
        files = {file: place for place, file in enumerate(named)}
        return {
            "files": [(printable(file), _kind(file)) for file in files],
            "fileEnds": [printable(file_label(file)) for file in files],
            "frames": [(printable(frame.function), files[frame.file], frame.line) for frame in self._frames],
            "parentsBack": self._parents_back,
            "nodeFrames": self._node_frames,
        }

    def _node(self, stack: Stack) -> int:
        if (node := self._nodes.get(stack)) is None:
            node = 0
            for frame in stack:
                child = self._children.get((node, frame))
                if child is None:
                    child = self._children[node, frame] = len(self._node_frames)
                    self._parents_back.append(child - node)
                    self._node_frames.append(self._frames.setdefault(frame, len(self._frames)))
                node = child
            self._nodes[stack] = node
        return node


def _cut(times: Counter[Stack], most_rows: int) -> Counter[Stack]:
    """The smallest stacks end at the user's line, and if there are still too many, the smallest of those go too."""
    for shorten, kept in ((_up_to_its_line, most_rows), (lambda _: (), 2 * most_rows)):
        if len(times) > kept:
            largest = times.most_common()
            times = Counter(dict(largest[:kept]))
            for stack, ns in largest[kept:]:
                times[(*shorten(stack), _OTHER)] += ns
    return times


def _up_to_its_line(stack: Stack) -> Stack:
    line = user_frame(stack)
    return stack[: len(stack) - stack[::-1].index(line)] if line else ()


def _kind(file: str) -> str:
    kinds = {OPERATOR_FILE: "operator", KERNEL_FILE: "kernel", WAIT_FILE: "wait", REMARK_FILE: "group"}
    return kinds.get(file) or ("user" if is_user_file(file) else "library")
