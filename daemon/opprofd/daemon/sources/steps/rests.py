"""When the watchpoints rest, so that the copying which they slow costs the job half a percent at most."""

import time
from contextlib import suppress

from opprofd.common.units import MS, SECOND
from opprofd.daemon.sources.base import SourceHealth, off
from opprofd.daemon.sources.native.perf.event import NoRingError
from opprofd.daemon.sources.steps.by_passes import StepsByPasses, find_engine, take_over
from opprofd.daemon.sources.steps.hardware.copying import CopyingLoss
from opprofd.daemon.sources.steps.hardware.hits import breakpoint_at
from opprofd.daemon.sources.steps.hardware.runs import Runs
from opprofd.daemon.sources.steps.series import PendingRows
from opprofd.daemon.sources.steps.watcher import Watcher
from opprofd.daemon.targets.target import Target

ALLOWED_SHARE = 0.005
# How far the loss may run ahead of that share: of the thread's running time, if the passes can then stand in,
# and of the wall time, if the steps then go uncounted.
_CLEAR_EXCESS_NS, _LARGEST_DEBT_NS = 30 * MS, 1500 * MS
# The steps that must have had equal passes, at each of those.
_MANY_STEPS, _FEW_STEPS = 20, 3
_REVIEW_NS = 200 * MS
# A rest ends on a full minute of the clock. Ranks wait for each other, so losses at different moments would add up.
_RETURNS_EVERY_NS = 60 * SECOND
_LONGEST_LULL_NS = 600 * SECOND
_SLOWS_COPYING = off(
    "on this processor a watchpoint slows the job's copying of memory, so it is armed only now and then",
    "use --trace, whose agent counts steps",
)


def _minute() -> int:
    return time.time_ns() // _RETURNS_EVERY_NS


class Rests:
    def __init__(self, target: Target, watcher: Watcher, rows: PendingRows) -> None:
        self.is_resting = False
        self._target = target
        self._watcher = watcher
        self._rows = rows
        self._loss = CopyingLoss(target.pid)
        self._debt_ns = self._excess_ns = 0.0
        self._reviewed_ns = time.monotonic_ns()
        self._minute = 0
        self._engine: int | None = None
        self._has_sought_engine = False
        self._passes: Runs | None = None
        self._stand_in: StepsByPasses | None = None

    @property
    def problem(self) -> SourceHealth | None:
        return _SLOWS_COPYING if self.is_resting and self._stand_in is None else None

    @property
    def wait_ns(self) -> int:
        if self._debt_ns and not self.is_resting:
            return min(self._passes.wait_ns if self._passes else SECOND, 2 * _REVIEW_NS)
        return self._passes.wait_ns if self._passes else SECOND

    def catch_up(self) -> None:
        if self._passes is not None:
            self._passes.poll()
        if self._stand_in is not None:
            self._stand_in.advance()

    def review(self) -> None:
        """Between the watcher's polls."""
        self.catch_up()
        now_ns, before_ns = time.monotonic_ns(), self._reviewed_ns
        if now_ns - before_ns >= _REVIEW_NS:
            self._reviewed_ns = now_ns
            lost_ns, cpu_ns = self._loss.take(self._watcher.memory)
            self._debt_ns = max(0, self._debt_ns + lost_ns - ALLOWED_SHARE * (now_ns - before_ns))
            self._excess_ns = max(0, self._excess_ns + lost_ns - ALLOWED_SHARE * cpu_ns)
            if self.is_resting:
                self._end_rest_if_due(before_ns, now_ns)
            else:
                self._begin_rest_if_due()
        self._loss.follow(self._watcher.watched_tids)

    def close(self) -> None:
        self._loss.follow(())
        self._drop_passes()

    def _begin_rest_if_due(self) -> None:
        # A search needs all the debug registers.
        if self._watcher.is_searching:
            self._has_sought_engine = self._engine is not None  # the framework may come with the next loop
        if self._watcher.is_searching or (self._passes and self._passes.ended and not self._passes.hot):
            self._drop_passes()
        elif self._passes is None and (self._excess_ns or self._debt_ns):
            self._watch_passes()
        is_urgent = self._debt_ns >= _LARGEST_DEBT_NS
        if (is_urgent or self._excess_ns >= _CLEAR_EXCESS_NS) and self._passes is not None:
            self._watcher.catch_up(last=False)
            self._passes.poll()
            self._stand_in = take_over(self._rows, self._passes, _FEW_STEPS if is_urgent else _MANY_STEPS)
        if self._stand_in or is_urgent:
            self._watcher.disarm()
            self.is_resting, self._excess_ns, self._minute = True, 0, _minute()

    def _end_rest_if_due(self, before_ns: int, now_ns: int) -> None:
        if self._stand_in and self._passes and self._passes.ended:  # we were late, or the loop has sped up
            self._drop_passes()
            self.is_resting = self._debt_ns >= _LARGEST_DEBT_NS
        # A new watchpoint tells nothing until its line runs, so the passes stay on through a hang.
        last_ns = self._stand_in.last_end_ns if self._stand_in else now_ns
        if self._debt_ns:
            self._minute = _minute()
        elif _minute() != self._minute and (last_ns >= before_ns or now_ns - last_ns > _LONGEST_LULL_NS):
            self._drop_passes()
            self.is_resting = False

    def _watch_passes(self) -> None:
        if not self._has_sought_engine:
            self._engine, self._has_sought_engine = find_engine(self._target.pid), True
        if self._engine is not None:
            with suppress(OSError, NoRingError):
                self._passes = Runs(breakpoint_at(self._target.leading_tid, self._engine))

    def _drop_passes(self) -> None:
        if self._passes is not None:
            self._passes.close()
        self._passes = self._stand_in = None
