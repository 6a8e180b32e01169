"""One name for each function, whichever source saw it."""

from collections import defaultdict
from collections.abc import Iterable

from opprofd.analysis.window.stacks import Frame, Stack
from opprofd.protos.v1.window_pb2 import Window


class FullNames:
    """PyTorch's own stacks, and those of the last release's agent, say `forward` for a sampled `Net.forward`.

    A file may have many a `forward`, so a frame takes a name only if its line is among that function's.
    """

    def __init__(self, windows: Iterable[Window]) -> None:
        self._lines: dict[tuple[str, str], dict[str, range]] = defaultdict(dict)
        self._named: dict[Frame, Frame] = {}
        self._stacks: dict[Stack, Stack] = {}
        for window in windows:
            strings = list(window.stack_table.strings)
            for frame in window.stack_table.frames:
                name, line = strings[frame.function], frame.line
                if "." in name and line > 0:
                    known = self._lines[strings[frame.file], name.rpartition(".")[2]]
                    lines = known.get(name, range(line, line + 1))
                    known[name] = range(min(lines.start, line), max(lines.stop, line + 1))

    def of(self, stack: Stack) -> Stack:
        if (named := self._stacks.get(stack)) is None:
            named = self._stacks[stack] = tuple(
                self._named.get(frame) or self._name(frame) for frame in stack
            )
        return named

    def _name(self, frame: Frame) -> Frame:
        known = self._lines.get((frame.file, frame.function), {})
        names = [name for name, lines in known.items() if frame.line in lines]
        self._named[frame] = Frame(names[0], frame.file, frame.line) if len(names) == 1 else frame
        return self._named[frame]
