"""From a pointer into a job's bytecode to its code object and line."""

from bisect import bisect_right, insort
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from opprofd.analysis.window.stacks import Frame
from opprofd.daemon.sources.cpython import Code, Interpreter

_MOST_POINTERS = 20_000
_MOST_CODES = 2_000
_OBJECT_ALIGNMENT = 16


class Position(NamedTuple):
    code: Code
    frame: Frame


class Positions:
    """Samples are read late, when their code may have been freed and its memory used for other code.

    So a line counts only if its code outlives the window, and never at an address where code has been freed.
    """

    def __init__(self, interpreter: Interpreter) -> None:
        self.known: dict[int, Position] = {}
        self._interpreter = interpreter
        self._codes: dict[int, Code] = {}
        self._starts: list[int] = []
        self._freed: set[int] = set()
        # Both hold for one window.
        self._not_code: set[int] = set()
        self._lives: dict[Code, bool] = {}

    def add(self, code: Code) -> None:
        if self._codes.get(code.start) is not code and code.address not in self._freed:
            if len(self._codes) >= _MOST_CODES:
                self._codes, self._starts = {}, []
            if code.start not in self._codes:
                insort(self._starts, code.start)
            self._codes[code.start] = code

    def at(self, pointer: int, others: Iterable[int] = ()) -> Position | None:
        """`others` are the loop's other variables. Before 3.11 only its frame leads to the code object."""
        position = self.known.get(pointer)
        if position is not None or pointer in self._not_code:
            return position
        code = self._code_around(pointer, others)
        if code is None or code.address in self._freed:
            if others:
                self._not_code.add(pointer)
            return None
        self.add(code)
        if len(self.known) >= _MOST_POINTERS:
            self.known.clear()
        position = self.known[pointer] = Position(code, code.frame_at(pointer - code.start))
        return position

    def places_in_code(self, sightings: Sequence[Sequence[int]]) -> list[int]:
        """The places that, in any of the sightings, point past the start of code that has been seen."""
        starts, codes = self._starts, self._codes
        inside = {
            value
            for value in set().union(*sightings)
            if (index := bisect_right(starts, value - 1)) and value < codes[starts[index - 1]].end
        }
        by_place = enumerate(zip(*sightings, strict=False))
        return [place for place, values in by_place if not inside.isdisjoint(values)]

    def still_lives(self, code: Code) -> bool:
        lives = self._lives.get(code)
        if lives is None:
            now = self._interpreter.code(code.address)
            same = now is code or (now is not None and _identity(now) == _identity(code))
            lives = self._lives[code] = same or self.has_ended()
        return lives

    def has_ended(self) -> bool:
        """Or has called exec. Its last samples keep their lines."""
        return not self._interpreter.memory.read_some(self._interpreter.runtime.start, 1)

    def end_window(self) -> None:
        if freed := {code for code, lives in self._lives.items() if not lives}:
            if len(self._freed) >= _MOST_CODES:
                self._freed.clear()
            self._freed.update(code.address for code in freed)
            self._codes = {start: code for start, code in self._codes.items() if code not in freed}
            self.known = {pointer: at for pointer, at in self.known.items() if at.code not in freed}
            self._starts = sorted(self._codes)
        self._not_code.clear()
        self._lives.clear()

    def _code_around(self, pointer: int, others: Iterable[int]) -> Code | None:
        index = bisect_right(self._starts, pointer)
        seen = self._codes[self._starts[index - 1]] if index else None
        if seen and pointer < seen.end and (self._interpreter.code(seen.address) is seen or self.has_ended()):
            return seen
        if self._interpreter.version >= (3, 11):
            return self._interpreter.code_around(pointer)
        frames = (value for value in others if value and value % _OBJECT_ALIGNMENT == 0)
        found = filter(None, map(self._interpreter.code_of_frame, frames))
        return next((code for code in found if code.start <= pointer < code.end), None)


def _identity(code: Code) -> tuple[object, ...]:
    return code.start, code.file, code.function, code.first_line, code.line_table
