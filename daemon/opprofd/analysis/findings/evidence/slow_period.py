"""Finding a period in which steps took longer than before."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, groupby, pairwise
from statistics import median
from typing import NamedTuple

from opprofd.analysis.findings import thresholds
from opprofd.analysis.findings.evidence.process_stats import ProcessStats
from opprofd.analysis.findings.evidence.share_shift import lines_of, share_series, slowdown_from_shares
from opprofd.analysis.findings.evidence.step_times import (
    WindowReading,
    level,
    segments,
    step_readings,
    usual_step_ns,
)
from opprofd.analysis.steps.counts import Origin, best_counter
from opprofd.analysis.window import end_unix_ns, middle_unix_ns

_RISES_TRIED = 2
# Turns a median difference between neighbours into a standard deviation.
_SCATTER = 1.05


class Period(NamedTuple):
    start_unix_ns: int
    end_unix_ns: int

    def of(self, one: ProcessStats) -> ProcessStats | None:
        inside = [w for w in one.windows if self.start_unix_ns <= middle_unix_ns(w) < self.end_unix_ns]
        return one.during(inside) if inside else None


class SlowPeriod(NamedTuple):
    before: Period
    after: Period
    factor: float
    before_ns: float | None
    """The step time, where it is known."""
    after_ns: float | None
    over: bool


def slow_period(one: ProcessStats) -> SlowPeriod | None:
    readings = step_readings(one.windows)
    if timed := max(_timed(one, readings), key=_time_lost, default=None):
        return timed
    return _from_shares(one)


def _rises(readings: list[WindowReading]) -> Iterator[tuple[list[WindowReading], list[WindowReading], bool]]:
    """The usual readings, those that then lay above them, and whether that is over."""
    parts = segments(readings) if len(readings) >= 3 else []
    for index in range(1, len(parts)):
        usual = level(list(chain(*parts[:index])))
        before = _longest_run_near(usual, parts[:index])
        after: list[WindowReading] = []
        for part in parts[index:]:
            if level(part) < thresholds.SLOWDOWN_LONG_RUN * usual:
                break
            after += part
        if len(after) >= 2 and _lasts(before, thresholds.SLOWDOWN_BEFORE_NS):
            over = after[-1] is not readings[-1]
            if _lasts(after, thresholds.SLOWDOWN_PASSED_NS if over else thresholds.SLOWDOWN_AFTER_NS):
                yield before, after, over


def _timed(one: ProcessStats, readings: list[WindowReading]) -> Iterator[SlowPeriod]:
    for before, after, over in _rises(readings):
        factor = level(after) / level(before)
        long_run = all(_lasts(part, thresholds.SLOWDOWN_LONG_RUN_NS) for part in (before, after))
        errors = math.log(factor) / (_scatter(readings) * math.sqrt(1 / len(before) + 1 / len(after)))
        if (
            factor >= (thresholds.SLOWDOWN_LONG_RUN if long_run else thresholds.SLOWDOWN)
            and errors >= thresholds.SLOWDOWN_CONFIRMED
            and (errors >= thresholds.SLOWDOWN_SIGNIFICANCE or _shifted(one, before, after))
            and _trains(before) == _trains(after)
        ):
            yield SlowPeriod(_period(before), _period(after), factor, level(before), level(after), over)


def _longest_run_near(usual_ns: float, parts: list[Sequence[WindowReading]]) -> list[WindowReading]:
    def near(part: Sequence[WindowReading]) -> bool:
        return 1 / thresholds.SLOWDOWN < level(part) / usual_ns < thresholds.SLOWDOWN

    runs = [list(chain(*run)) for is_near, run in groupby(parts, near) if is_near]
    return max(runs, key=lambda run: sum(reading.window.duration_ns for reading in run), default=[])


def _scatter(readings: list[WindowReading]) -> float:
    jumps = sorted(abs(math.log(later.value / earlier.value)) for earlier, later in pairwise(readings))
    # The change itself is one jump, or two if it fell within a window.
    seen = _SCATTER * median(jumps[:-2] or [0])
    # A few readings may agree by chance. The estimates in old recordings scatter most for short steps.
    usual = min(readings, key=lambda reading: reading.value)
    counter = best_counter([usual.window])
    rough = counter and counter.origin is Origin.ESTIMATE and usual.value < thresholds.SLOWDOWN_ROUGH_BELOW_NS
    return max(seen, thresholds.SLOWDOWN_ROUGH_NOISE if rough else thresholds.SLOWDOWN_NOISE)


def _shifted(one: ProcessStats, before: Sequence[WindowReading], after: Sequence[WindowReading]) -> bool:
    """Whether the stacks or the kernel confirm that something changed."""
    earlier, later = (one.during([reading.window for reading in side]) for side in (before, after))
    was, now = lines_of(earlier), lines_of(later)
    gains = [now[line] - was[line] for line in now] + [later.cpu_starved - earlier.cpu_starved]
    return max(gains) >= thresholds.SLOWDOWN_SHIFT


def _from_shares(one: ProcessStats) -> SlowPeriod | None:
    for readings in share_series(one):
        rises = sorted(_rises(readings), key=lambda rise: level(rise[0]) / level(rise[1]))
        for earlier, later, over in rises[:_RISES_TRIED]:
            before, after = (one.during([reading.window for reading in side]) for side in (earlier, later))
            before_ns, after_ns = usual_step_ns(before.windows), usual_step_ns(after.windows)
            if before_ns and after_ns and after_ns < thresholds.SLOWDOWN_LONG_RUN * before_ns:
                continue
            if factor := slowdown_from_shares(before, after):
                return SlowPeriod(_period(earlier), _period(later), factor, None, after_ns, over)
    return None


def _period(readings: Sequence[WindowReading]) -> Period:
    return Period(readings[0].window.start_unix_ns, end_unix_ns(readings[-1].window))


def _lasts(readings: Sequence[WindowReading], least_ns: int) -> bool:
    start_ns, end_ns = _period(readings) if readings else (0, 0)
    return end_ns - start_ns >= least_ns and sum(one.steps for one in readings) >= thresholds.SLOWDOWN_STEPS


def _trains(readings: Sequence[WindowReading]) -> bool:
    """Evaluation has steps too, but shorter ones."""
    return any(phase.name == "backward" for reading in readings for phase in reading.window.python.phases)


def _time_lost(found: SlowPeriod) -> float:
    return (found.after.end_unix_ns - found.after.start_unix_ns) * (1 - 1 / found.factor)
