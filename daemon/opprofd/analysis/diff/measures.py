"""One side of a comparison: what each operator, shape, line and kernel costs, and how sure that is."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from statistics import fmean
from typing import NamedTuple

from opprofd.analysis.diff.rows import ONE_TIMING_ERROR, SampleTotals, TimedRow, summed_variance
from opprofd.analysis.profile import Profile
from opprofd.analysis.report import Report, build_report
from opprofd.analysis.steps.counts import Origin, step_count, without_tracing
from opprofd.analysis.window import process_key
from opprofd.common.units import SECOND, ms
from opprofd.protos.v1.common_pb2 import ROLE_TRAINER, Timing
from opprofd.protos.v1.window_pb2 import Window

_BATCHES = 10
_STEPS_FOR_NOISE = 12


class Estimate(NamedTuple):
    ms: float
    variance: float


@dataclass
class StepTime:
    step: Estimate
    method: str
    count: int


@dataclass
class RowTimes:
    """Time summed over the side's processes. Divided by `units`, it is the time for each step or second."""

    rows: Mapping[Hashable, Estimate]
    units: float
    relative_error: float = 0.0
    """Of `units`."""
    sample_ms: float = 0.0
    """What one sample stands for, if these were sampled."""
    calls: Mapping[Hashable, int] | None = None


class DiffSide:
    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.report = build_report(profile.totals)
        self._trainers = [w for w in profile.totals if w.process.role == ROLE_TRAINER] or profile.totals

    def step_time(self, traced: bool) -> StepTime | None:
        """The slowest trainer's, in the steps that ran under the profiler or in the others."""
        step_times = [steps for window in self._trainers if (steps := self._step_time_of(window, traced))]
        return max(step_times, key=lambda steps: (steps.method == "counted", steps.step.ms), default=None)

    def _step_time_of(self, total: Window, traced: bool) -> StepTime | None:
        timing = total.steps.traced if traced else _untraced(total)
        if timing.count <= 0 or timing.total_ns <= 0:
            return None
        mean_ms = ms(timing.total_ns) / timing.count
        spread = summed_variance(timing.count, ms(timing.total_ns), ms(timing.min_ns), ms(timing.max_ns))
        step, method, count = Estimate(mean_ms, spread / timing.count**2), "counted", timing.count
        variance = max(step.variance, 0 if traced else self._variance_over_run(total))
        return StepTime(Estimate(step.ms, variance), method, count)

    def _variance_over_run(self, total: Window) -> float:
        """The variance of the mean step time, from parts of the run: slow steps come in bursts."""
        windows = [w for w in self.profile.history if process_key(w) == process_key(total)]
        step_times = (list(_step_times(batch)) for batch in _batches(windows))
        return _variance_of_mean([fmean(times) for times in step_times if times])

    def sampled(
        self, totals_of: Callable[[Sequence[Window], bool], SampleTotals], steps: StepTime | None
    ) -> RowTimes | None:
        has_trainers = self._trainers[0].process.role == ROLE_TRAINER
        whole = totals_of(self.profile.totals, has_trainers)
        if not whole.ms or min(whole.samples, whole.all_ms, whole.observed_ms) <= 0:
            return None
        parts = [totals_of(batch, has_trainers) for batch in _batches(self.profile.history)]
        parts = [part for part in parts if part.observed_ms > 0]
        sample_ms = whole.all_ms / whole.samples

        def variance(key: Hashable, time_ms: float) -> float:
            """Each sample falls in the row or does not; and some work, such as a checkpoint, comes in bursts."""
            binomial = max(time_ms * sample_ms * (1 - time_ms / whole.all_ms), 0)
            rates = [part.ms.get(key, 0.0) / part.observed_ms for part in parts]
            return max(binomial, _variance_of_mean(rates) * whole.observed_ms**2)

        rows = {key: Estimate(time_ms, variance(key, time_ms)) for key, time_ms in whole.ms.items()}
        if steps is None:
            return RowTimes(rows, whole.observed_ms / ms(SECOND), sample_ms=sample_ms)
        step = steps.step
        return RowTimes(rows, whole.observed_ms / step.ms, math.sqrt(step.variance) / step.ms, sample_ms)

    def traced(self, timings_of: Callable[[Report], Iterable[TimedRow]]) -> RowTimes | None:
        rows = _added(timings_of(self.report))
        if not rows or self.report.tracing is None:
            return None
        steps = self.report.tracing.steps
        by_step = [_added(timings_of(report)) for report in self._step_reports]

        def variance(key: Hashable, row: TimedRow) -> float:
            if len(by_step) < 2:
                return row.variance
            times = [step[key].ms if key in step else 0.0 for step in by_step]
            return _variance_of_mean(times) * steps**2

        figures = {key: Estimate(row.ms, variance(key, row)) for key, row in rows.items()}
        calls = {key: row.calls for key, row in rows.items()}
        return RowTimes(figures, steps, ONE_TIMING_ERROR / math.sqrt(max(steps, 1)), calls=calls)

    @cached_property
    def _step_reports(self) -> list[Report]:
        """An operator's calls differ by design. What is noise shows in how its sum differs between steps."""
        if self.report.tracing is None or self.report.tracing.steps < 2:
            return []
        from opprofd.analysis.profile.splits import traced_by_step  # which needs numpy

        return list(islice(traced_by_step(self.profile), _STEPS_FOR_NOISE))


def _added(timings: Iterable[TimedRow]) -> dict[Hashable, TimedRow]:
    sums: dict[Hashable, TimedRow] = {}
    for row in timings:
        old = sums.get(row.key, TimedRow(row.key, 0, 0.0, 0.0))
        sums[row.key] = TimedRow(row.key, old.calls + row.calls, old.ms + row.ms, old.variance + row.variance)
    return sums


def _untraced(window: Window) -> Timing:
    count = step_count(window)
    count = without_tracing(window, count) if count and count.counter.origin is not Origin.ESTIMATE else None
    return count.durations if count else Timing()


def _step_times(windows: Iterable[Window]) -> Iterable[float]:
    return (ms(timing.total_ns) / timing.count for timing in map(_untraced, windows) if timing.count > 0)


def _batches(windows: Sequence[Window]) -> list[Sequence[Window]]:
    size = -(-len(windows) // _BATCHES) or 1
    return [windows[start : start + size] for start in range(0, len(windows), size)]


def _variance_of_mean(values: Sequence[float]) -> float:
    if len(values) < 2:
        return 0.0
    mean = fmean(values)
    return math.fsum((value - mean) ** 2 for value in values) / (len(values) - 1) / len(values)
