"""The flame graph's data: the stacks of all measures as one tree of prefixes, in flat arrays."""

from functools import cache
from typing import Any

from opprofd.analysis.classify.user_code import is_user_file
from opprofd.analysis.exports.weights import (
    KERNEL_FILE,
    OPERATOR_FILE,
    REMARK_FILE,
    TITLES,
    WAIT_FILE,
    Measure,
)
from opprofd.analysis.window.stacks import Frame, Stack
from opprofd.common.text import printable
from opprofd.common.units import MS


class _Prefixes:
    """Node 0 is the empty stack, and each other node is an earlier one and one more frame."""

    def __init__(self) -> None:
        self.frames: dict[Frame, int] = {}
        self.parents_back = [0]
        """How many nodes back the parent is: mostly 1, which is short to write."""
        self.node_frames = [0]
        self._nodes: dict[tuple[int, Frame], int] = {}
        self.node = cache(self._node)

    def _node(self, stack: Stack) -> int:
        node = 0
        for frame in stack:
            child = self._nodes.get((node, frame))
            if child is None:
                child = self._nodes[node, frame] = len(self.node_frames)
                self.parents_back.append(child - node)
                self.node_frames.append(self.frames.setdefault(frame, len(self.frames)))
            node = child
        return node


def flame_data(found: dict[str, Measure]) -> dict[str, Any]:
    prefixes = _Prefixes()
    measures = [
        {
            "name": name,
            "title": TITLES[name],
            "owners": [
                {
                    "title": printable(owner.title),
                    "main": owner.main,
                    "nodes": list(map(prefixes.node, stacks)),
                    "ms": [ns / MS for ns in stacks.values()],
                }
                for owner, stacks in measure.items()
            ],
        }
        for name, measure in found.items()
    ]
    files: dict[str, int] = {}
    frames = [
        (printable(frame.function), files.setdefault(frame.file, len(files)), frame.line)
        for frame in prefixes.frames
    ]
    return {
        "files": [(printable(file), _kind(file)) for file in files],
        "frames": frames,
        "parentsBack": prefixes.parents_back,
        "nodeFrames": prefixes.node_frames,
        "measures": measures,
    }


def _kind(file: str) -> str:
    kinds = {OPERATOR_FILE: "operator", KERNEL_FILE: "kernel", WAIT_FILE: "wait", REMARK_FILE: "group"}
    return kinds.get(file) or ("user" if is_user_file(file) else "library")
