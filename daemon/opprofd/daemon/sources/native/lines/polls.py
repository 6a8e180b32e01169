"""Reading a process's live frames, for as long as there is something to learn from them."""

import random
import time

from opprofd.common.units import MS
from opprofd.daemon.sources.cpython import Interpreter
from opprofd.daemon.sources.native.drain import DRAIN_THREAD, Drainable
from opprofd.daemon.sources.native.lines.positions import Positions

_LONGEST_INTERVAL_NS = 20 * MS
_MOST_OWED = 100
_MOST_POINTERS = 20_000
# Whatever stays unlearned, polls take no more CPU time than this at once, and this share in the long run.
_LARGEST_ALLOWANCE_NS = 40 * MS
_ALLOWED_SHARE = 0.001


class Polls(Drainable):
    def __init__(self, interpreter: Interpreter, positions: Positions) -> None:
        super().__init__()
        self.pointers: set[int] = set()
        """The instructions at which some frame was."""
        self.count = 0
        self._interpreter = interpreter
        self._positions = positions
        self._owed: list[int] = []
        self._states: dict[int, int] = {}
        self._allowance_ns, self._allowed_at_ns = _LARGEST_ALLOWANCE_NS, time.monotonic_ns()

    def ask(self, tid: int, count: int) -> None:
        if len(self._owed) < _MOST_OWED and self.cost_ns < self._allowance_ns and self.error is None:
            if not self._owed:
                DRAIN_THREAD.add(self)
            self._owed += [tid] * count

    def drain(self) -> None:
        tid = self._owed.pop()
        if tid not in self._states:
            self._states = {tid: 0} | self._states | self._interpreter.threads()
        if frames := self._interpreter.frames(self._states[tid]):
            if len(self.pointers) >= _MOST_POINTERS:
                self.pointers.clear()
            for frame in frames:
                if frame.offset and (pointer := frame.code.start + frame.offset) not in self.pointers:
                    self.pointers.add(pointer)
                    self._positions.add(frame.code)
            self.count += 1
        self.due_ns = time.monotonic_ns() + random.randrange(_LONGEST_INTERVAL_NS)
        if not self._owed or self.cost_ns >= self._allowance_ns:
            self.stop()

    def stop(self) -> None:
        self._owed.clear()
        DRAIN_THREAD.remove(self)

    def take_cost_ns(self) -> int:
        """Raises whatever ended the polling."""
        if self.error is not None:
            error, self.error = self.error, None
            self._owed.clear()
            raise error
        cost_ns, self.cost_ns, now_ns = self.cost_ns, 0, time.monotonic_ns()
        earned_ns = round((now_ns - self._allowed_at_ns) * _ALLOWED_SHARE)
        self._allowance_ns = min(self._allowance_ns - cost_ns + earned_ns, _LARGEST_ALLOWANCE_NS)
        self._allowed_at_ns = now_ns
        self._states.clear()
        return cost_ns
