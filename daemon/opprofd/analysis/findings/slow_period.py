"""Finding a period in which steps took longer than before."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from statistics import median
from typing import NamedTuple

from opprofd.analysis.findings import thresholds
from opprofd.analysis.findings.activity import MODEL_PHASES, Activity
from opprofd.analysis.findings.step_times import Reading, level, segments, step_readings
from opprofd.analysis.findings.stretch import Stretch
from opprofd.analysis.rhythm import longest_period
from opprofd.analysis.stacks import Stack
from opprofd.analysis.windows import end_unix_ns
from opprofd.protos.v1.window_pb2 import Window

_NOTABLE_LINE = 0.03
# Turns a median difference between neighbours into a standard deviation.
_SCATTER = 1.05


class Period(NamedTuple):
    start_unix_ns: int
    end_unix_ns: int

    def of(self, one: Stretch) -> Stretch | None:
        inside = [w for w in one.windows if self.start_unix_ns <= _middle_ns(w) < self.end_unix_ns]
        return one.during(inside) if inside else None


class SlowPeriod(NamedTuple):
    before: Period
    after: Period
    factor: float
    before_ns: float | None
    """The step time, where it is known."""
    after_ns: float | None
    over: bool


def slow_period(one: Stretch) -> SlowPeriod | None:
    readings = step_readings(one.windows)
    if timed := max(_timed(one, readings), key=_time_lost, default=None):
        return timed
    # Steps that were timed all along, and did not slow down, settle the matter.
    recent = one.windows[-thresholds.SLOWDOWN_UNTIMED_WINDOWS :]
    timed_ns = sum(reading.value * reading.steps for reading in step_readings(recent))
    if timed_ns > 0.8 * sum(window.duration_ns for window in recent):
        return None
    return _from_shares(one, recent) or _became_timed(one, recent)


def _timed(one: Stretch, readings: list[Reading]) -> Iterator[SlowPeriod]:
    if len(readings) < 3:
        return
    jumps = (abs(math.log(later.value / earlier.value)) for earlier, later in pairwise(readings))
    parts = segments(readings)
    # The change itself is one jump, or two if it fell within a window.
    steady_jumps = sorted(jumps)[:-2] if len(readings) < 8 else list(jumps)
    scatter = max(_SCATTER * median(steady_jumps or [0]), thresholds.SLOWDOWN_NOISE)
    for index in range(1, len(parts)):
        earlier = [part for part in parts[:index] if _lasts(part, thresholds.SLOWDOWN_BEFORE_NS)]
        if not earlier:
            continue
        # What it usually was: a short, lucky stretch is no yardstick.
        usual_ns = level([reading for part in parts[:index] for reading in part])
        before = max(earlier, key=lambda part: _period(part).end_unix_ns - _period(part).start_unix_ns)
        before_ns = max(level(before), usual_ns) if len(earlier) > 1 else level(before)
        after: list[Reading] = []
        for part in parts[index:]:
            if level(part) < thresholds.SLOWDOWN_LONG_RUN * before_ns:
                break
            after += part
        if len(after) < 2 or not _lasts(after, thresholds.SLOWDOWN_AFTER_NS):
            continue
        factor, over = level(after) / before_ns, after[-1] is not readings[-1]
        long_run = all(_lasts(part, thresholds.SLOWDOWN_LONG_RUN_NS) for part in (before, after))
        error = scatter * math.sqrt(1 / len(before) + 1 / len(after))
        if (
            factor >= (thresholds.SLOWDOWN_LONG_RUN if long_run else thresholds.SLOWDOWN)
            and math.log(factor) >= thresholds.SLOWDOWN_SIGNIFICANCE * error
            and (not over or _lasts(after, thresholds.SLOWDOWN_PASSED_NS))
            and _trains(before) == _trains(after)
        ):
            yield SlowPeriod(_period(before), _period(after), factor, before_ns, level(after), over)


def _from_shares(one: Stretch, windows: Sequence[Window]) -> SlowPeriod | None:
    """Steps too short to time: if one line grows and all others shrink alike, the step grew by as much."""
    for phase in MODEL_PHASES:
        shares = [(w, one.during([w]).phases[phase]) for w in windows if w.duration_ns >= thresholds.STUB_NS]
        parts = segments([Reading(window, 1 / (share + 0.02), math.inf) for window, share in shares], depth=1)
        if len(parts) != 2 or level(parts[1]) < thresholds.SLOWDOWN * level(parts[0]):
            continue
        if _lasts(parts[0], thresholds.SLOWDOWN_BEFORE_NS) and _lasts(parts[1], thresholds.SLOWDOWN_AFTER_NS):
            before, after = (one.during([reading.window for reading in part]) for part in parts)
            if factor := _dilution(before, after):
                timed = step_readings(after.windows)
                after_ns = level(timed) if timed else None
                return SlowPeriod(_period(parts[0]), _period(parts[1]), factor, None, after_ns, False)
    return None


def _dilution(before: Stretch, after: Stretch) -> float | None:
    was, now = _lines(before), _lines(after)
    grown = {line for line in now if now[line] > was[line] + _NOTABLE_LINE}
    rest_was, rest_now = (sum(s for line, s in lines.items() if line not in grown) for lines in (was, now))
    shrunk = {line[1] for line in was if was[line] >= _NOTABLE_LINE and was[line] > 1.3 * now[line]}
    if len(shrunk) < 2 or shrunk.isdisjoint(MODEL_PHASES) or not rest_now:
        return None
    if rest_was < thresholds.SLOWDOWN_UNTIMED * rest_now or after.share(Activity.COMPILE) > _NOTABLE_LINE:
        return None
    # An evaluation or a checkpoint is one long visit, where a slower step is many short ones.
    sites = [after.reader.sites(w)[index] for w in after.windows for index in w.python.stack_series]
    visits = [len(list(run)) for new, run in groupby((s.path, s.phase) in grown for s in sites) if new]
    if len(visits) < 2 * thresholds.SLOWDOWN_STEPS or max(visits) > sum(visits) / 4:
        return None
    error = math.sqrt(1 / (rest_now * len(sites)) + 1 / (rest_was * max(_samples(before.windows), 1)))
    factor = rest_was / rest_now
    return factor if math.log(factor) >= thresholds.SLOWDOWN_SIGNIFICANCE * error else None


def _became_timed(one: Stretch, windows: Sequence[Window]) -> SlowPeriod | None:
    """Steps were too short to show a rhythm, and now show one."""
    after = step_readings(windows)
    if len(after) < 2 or not _lasts(after, thresholds.SLOWDOWN_AFTER_NS):
        return None
    # The window before the first timed one may hold the change.
    earlier = [w for w in windows if end_unix_ns(w) <= after[0].window.start_unix_ns][:-1]
    earlier = earlier[-one.reader.most_windows :]
    sites = [one.reader.sites(window)[index] for window in earlier for index in window.python.stack_series]
    longest = longest_period(bytes(site.phase == "backward" for site in sites))
    if not longest:
        return None
    factor = level(after) * len(sites) / (longest * max(sum(w.python.series_duration_ns for w in earlier), 1))
    before = Period(earlier[0].start_unix_ns, end_unix_ns(earlier[-1]))
    slower = SlowPeriod(before, _period(after), factor, None, level(after), False)
    return slower if factor >= thresholds.SLOWDOWN else None


def _lines(one: Stretch) -> dict[tuple[Stack, str], float]:
    lines: dict[tuple[Stack, str], float] = defaultdict(float)
    for site, share in one.training.items():
        lines[site.path, site.phase] += share
    return lines


def _samples(windows: Sequence[Window]) -> int:
    return sum(len(window.python.stack_series) for window in windows)


def _period(readings: Sequence[Reading]) -> Period:
    return Period(readings[0].window.start_unix_ns, end_unix_ns(readings[-1].window))


def _lasts(readings: Sequence[Reading], least_ns: int) -> bool:
    start_ns, end_ns = _period(readings)
    return end_ns - start_ns >= least_ns and sum(one.steps for one in readings) >= thresholds.SLOWDOWN_STEPS


def _trains(readings: Sequence[Reading]) -> bool:
    """Evaluation has steps too, but shorter ones."""
    return any(phase.name == "backward" for reading in readings for phase in reading.window.python.phases)


def _time_lost(found: SlowPeriod) -> float:
    return (found.after.end_unix_ns - found.after.start_unix_ns) * (1 - 1 / found.factor)


def _middle_ns(window: Window) -> int:
    return (window.start_unix_ns + end_unix_ns(window)) // 2
