"""What the profiler does in each step, by the convention that Paddle and PyTorch share."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple


class State(Enum):
    CLOSED = "C"
    READY = "W"
    """Warming up: nothing is kept."""
    RECORD = "R"
    RECORD_LAST = "X"


class Schedule(NamedTuple):
    record: int
    ready: int = 0
    closed: int = 0
    skip_first: int = 0
    repeat: int = 1
    """0 is endless."""

    @property
    def period(self) -> int:
        return self.closed + self.ready + self.record

    def over(self, step: int) -> bool:
        return self.repeat > 0 and step >= self.skip_first + self.repeat * self.period

    def state(self, step: int) -> State:
        place = (step - self.skip_first) % self.period
        if step < self.skip_first or self.over(step) or place < self.closed:
            return State.CLOSED
        if place < self.closed + self.ready:
            return State.READY
        return State.RECORD_LAST if place == self.period - 1 else State.RECORD
