"""Telling where one step ends and the next begins, and timing the steps."""

from __future__ import annotations

from collections import deque
from threading import get_ident
from time import monotonic_ns, time_ns
from typing import Hashable

_MOST_UNSENT = 100_000


class StepCounter:
    """A job may have several optimizers or programs. The one that runs most often marks the steps."""

    def __init__(self) -> None:
        self.rows: deque[tuple[int, int, int | None, bool]] = deque(maxlen=_MOST_UNSENT)
        """Each step's end in Unix time, its duration, its time in the loader, and whether it was traced."""
        self.count = 0
        self.latest_ns = 0
        self.thread: int | None = None
        self.began_ns: int | None = None
        self.shortcut: Hashable = None
        """The source whose runs need only be counted, for as long as no window is open or wanted."""
        self.spent_ns = 0
        """The job's time that went into counting, as far as a clock inside our hooks can tell."""
        self._lead: Hashable = None
        self._runs_without_lead: dict[Hashable, int] = {}
        self._runs_to_take_lead = 2
        self._reader_ns: int | None = None

    def ends_step(self, source: Hashable) -> bool:
        """Whether this run of an optimizer or program is the end of a step."""
        if self._lead is not None and source != self._lead:
            if len(self._runs_without_lead) > _MOST_UNSENT:  # a new one for every step
                self._runs_without_lead.clear()
            runs = self._runs_without_lead[source] = self._runs_without_lead.get(source, 0) + 1
            if runs < self._runs_to_take_lead:
                return False
            self._runs_to_take_lead *= 2  # so that two which take turns in bursts settle on one
        self._lead = source
        self._runs_without_lead.clear()
        return True

    def took_shortcut(self, source: Hashable, end_ns: int) -> bool:
        """`end` and `begin` in one, if that is all there is to do. In a short step each further call shows."""
        began_ns = self.began_ns
        if source != self.shortcut or began_ns is None or get_ident() != self.thread:
            return False
        self.count += 1
        self.latest_ns = end_ns - began_ns
        self.rows.append((time_ns(), self.latest_ns, self._reader_ns, False))
        self._reader_ns = self._reader_ns and 0
        self.began_ns = began_ns = monotonic_ns()
        self.spent_ns += began_ns - end_ns
        return True

    def end(self, traced: bool) -> tuple[int, int]:
        """Gives the step's end and duration. The first to end began before we came, and does not count."""
        end_unix_ns = time_ns()
        if self.began_ns is not None:
            self.count += 1
            self.latest_ns = monotonic_ns() - self.began_ns
            self.rows.append((end_unix_ns, self.latest_ns, self._reader_ns, traced))
        return end_unix_ns, self.latest_ns

    def begin(self) -> None:
        """Called after the profiler has been switched, so that no step's time includes the stall."""
        self.thread = get_ident()
        self._reader_ns = self._reader_ns and 0
        self.began_ns = monotonic_ns()

    def add_reading(self, duration_ns: int) -> None:
        if get_ident() == self.thread:  # a prefetching thread's wait is not the step's
            self._reader_ns = (self._reader_ns or 0) + duration_ns
