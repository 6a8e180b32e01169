"""Finding a period in which steps took longer than before."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, groupby, pairwise
from statistics import median
from typing import NamedTuple

from opprofd.analysis.findings import thresholds
from opprofd.analysis.findings.activity import MODEL_PHASES, Activity
from opprofd.analysis.findings.step_times import Reading, level, segments, step_readings, usual_step_ns
from opprofd.analysis.findings.stretch import Stretch
from opprofd.analysis.rhythm import longest_period
from opprofd.analysis.stacks import Stack
from opprofd.analysis.windows import end_unix_ns
from opprofd.protos.v1.window_pb2 import Window

_NOTABLE_LINE = 0.03
_SHRUNK = 1.3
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
    recent = one.windows[-thresholds.SLOWDOWN_UNTIMED_WINDOWS :]
    return _from_shares(one, recent) or _became_timed(one, recent)


def _timed(one: Stretch, readings: list[Reading]) -> Iterator[SlowPeriod]:
    if len(readings) < 3:
        return
    jumps = (abs(math.log(later.value / earlier.value)) for earlier, later in pairwise(readings))
    parts = segments(readings)
    # The change itself is one jump, or two if it fell within a window.
    steady_jumps = sorted(jumps)[:-2] if len(readings) < 8 else list(jumps)
    scatter = max(_SCATTER * median(steady_jumps or [0]), _least_scatter(readings))
    for index in range(1, len(parts)):
        before_ns = level([reading for part in parts[:index] for reading in part])
        before = _longest_run_near(before_ns, parts[:index])
        if not _lasts(before, thresholds.SLOWDOWN_BEFORE_NS):
            continue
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
            and math.log(factor) >= thresholds.SLOWDOWN_CONFIRMED * error
            and (math.log(factor) >= thresholds.SLOWDOWN_SIGNIFICANCE * error or _shifted(one, before, after))
            and (not over or _lasts(after, thresholds.SLOWDOWN_PASSED_NS))
            and _trains(before) == _trains(after)
        ):
            yield SlowPeriod(_period(before), _period(after), factor, before_ns, level(after), over)


def _longest_run_near(usual_ns: float, parts: list[Sequence[Reading]]) -> list[Reading]:
    def near(part: Sequence[Reading]) -> bool:
        return 1 / thresholds.SLOWDOWN < level(part) / usual_ns < thresholds.SLOWDOWN

    runs = [list(chain(*run)) for is_near, run in groupby(parts, near) if is_near]
    return max(runs, key=lambda run: sum(reading.window.duration_ns for reading in run), default=[])


def _least_scatter(readings: list[Reading]) -> float:
    """A few readings may agree by chance. Estimates of short steps scatter most, since some go unseen."""
    usual = min(readings, key=lambda reading: reading.value)
    rough = not usual.window.steps.counted.count and usual.value < thresholds.SLOWDOWN_ROUGH_BELOW_NS
    return thresholds.SLOWDOWN_ROUGH_NOISE if rough else thresholds.SLOWDOWN_NOISE


def _shifted(one: Stretch, before: Sequence[Reading], after: Sequence[Reading]) -> bool:
    """Whether the stacks or the kernel confirm that something changed."""
    earlier, later = (one.during([reading.window for reading in side]) for side in (before, after))
    was, now = _lines(earlier), _lines(later)
    gains = [now[line] - was[line] for line in now] + [later.denied - earlier.denied]
    return max(gains) >= thresholds.SLOWDOWN_SHIFT


def _from_shares(one: Stretch, windows: Sequence[Window]) -> SlowPeriod | None:
    """Steps too short to time: if one line grows and all others shrink alike, the step grew by as much."""
    singles = [one.during([window]) for window in windows if window.duration_ns >= thresholds.STUB_NS]
    for shares in _shrinking_shares(singles):
        readings = [
            Reading(single.windows[0], 1 / (share + _NOTABLE_LINE), math.inf) for single, share in shares
        ]
        parts = segments(readings, depth=1)
        if len(parts) != 2 or level(parts[1]) < thresholds.SLOWDOWN_LONG_RUN * level(parts[0]):
            continue
        if not _lasts(parts[0], thresholds.SLOWDOWN_BEFORE_NS) or not _lasts(
            parts[1], thresholds.SLOWDOWN_AFTER_NS
        ):
            continue
        before, after = (one.during([reading.window for reading in part]) for part in parts)
        before_ns, after_ns = usual_step_ns(before.windows), usual_step_ns(after.windows)
        if before_ns and after_ns and after_ns < thresholds.SLOWDOWN_LONG_RUN * before_ns:
            return None
        if factor := _dilution(before, after):
            return SlowPeriod(_period(parts[0]), _period(parts[1]), factor, None, after_ns, False)
    return None


def _shrinking_shares(singles: list[Stretch]) -> Iterator[list[tuple[Stretch, float]]]:
    """Shares, window by window, that would fall if something else grew."""
    if len(singles) < 3:
        return
    for phase in MODEL_PHASES:
        yield [(single, single.phases[phase]) for single in singles]
    recent = singles[-singles[0].reader.most_windows :]
    latest = {line: share for line, share in _lines(recent[-1]).items() if line[1] != "backward"}
    if latest:
        largest = max(latest, key=latest.__getitem__)
        yield [(single, 1 - _lines(single)[largest]) for single in recent]


def _dilution(before: Stretch, after: Stretch) -> float | None:
    was, now = _lines(before), _lines(after)
    grown = {line for line in now if now[line] > was[line] + _NOTABLE_LINE}
    shrunk = [line for line in was if was[line] >= _NOTABLE_LINE and was[line] > _SHRUNK * now[line]]
    # If instead one line got faster, it alone shrank and all the others grew.
    of_model = any(line[1] in MODEL_PHASES for line in shrunk) or len(grown) == 1
    if len(shrunk) < 2 or not of_model or after.share(Activity.COMPILE) > _NOTABLE_LINE:
        return None
    # An evaluation or a checkpoint is one long visit, where a slower step is many short ones.
    sites = [after.reader.sites(w)[index] for w in after.windows for index in w.python.stack_series]
    visits = [len(list(run)) for new, run in groupby((s.path, s.phase) in grown for s in sites) if new]
    if len(visits) < 2 * thresholds.SLOWDOWN_STEPS or max(visits) > sum(visits) / 4:
        return None
    # A forward line that grew may have taken the backward pass with it.
    backward = {line for line in was if line[1] == "backward" and any(new[1] == "forward" for new in grown)}
    for changed in (grown | backward, grown):
        rest_was, rest_now = (
            sum(s for line, s in side.items() if line not in changed) for side in (was, now)
        )
        if rest_now and rest_was >= thresholds.SLOWDOWN_UNTIMED * rest_now:
            counts = (rest_was, max(_samples(before.windows), 1)), (rest_now, len(sites))
            error = math.sqrt(sum(abs(1 - share) / (share * samples) for share, samples in counts))
            if math.log(rest_was / rest_now) >= thresholds.SLOWDOWN_SIGNIFICANCE * error:
                return rest_was / rest_now
    return None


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
    start_ns, end_ns = _period(readings) if readings else (0, 0)
    return end_ns - start_ns >= least_ns and sum(one.steps for one in readings) >= thresholds.SLOWDOWN_STEPS


def _trains(readings: Sequence[Reading]) -> bool:
    """Evaluation has steps too, but shorter ones."""
    return any(phase.name == "backward" for reading in readings for phase in reading.window.python.phases)


def _time_lost(found: SlowPeriod) -> float:
    return (found.after.end_unix_ns - found.after.start_unix_ns) * (1 - 1 / found.factor)


def _middle_ns(window: Window) -> int:
    return (window.start_unix_ns + end_unix_ns(window)) // 2
