"""One side of a comparison: what each operator, shape, line and kernel costs, and how sure that is."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from statistics import fmean
from typing import NamedTuple, TypeVar

from opprofd.analysis.diff.rows import ONE_TIMING_ERROR, SampleTotals, TimedRow
from opprofd.analysis.profile import Profile
from opprofd.analysis.report import Report, build_report
from opprofd.analysis.steps.summary import step_summary
from opprofd.common.units import SECOND, ms
from opprofd.protos.v1.common_pb2 import ROLE_TRAINER
from opprofd.protos.v1.window_pb2 import Window

_Item = TypeVar("_Item")

_BATCHES = 10
_STEPS_FOR_NOISE = 12


class Estimate(NamedTuple):
    ms: float
    variance: float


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
        self.trainers = [w for w in profile.totals if w.process.role == ROLE_TRAINER] or profile.totals
        if len(self.report.jobs) > 1:  # a side may be several runs of one script, and each run is a job
            self.report.steps = step_summary(self.trainers)

    def sampled(
        self, totals_of: Callable[[Sequence[Window], bool], SampleTotals], step: Estimate | None
    ) -> RowTimes | None:
        has_trainers = self.trainers[0].process.role == ROLE_TRAINER
        whole = totals_of(self.profile.totals, has_trainers)
        if not whole.ms or min(whole.samples, whole.all_ms, whole.observed_ms) <= 0:
            return None
        parts = [totals_of(batch, has_trainers) for batch in batches(self.profile.history)]
        parts = [part for part in parts if part.observed_ms > 0]
        sample_ms = whole.all_ms / whole.samples

        def variance(key: Hashable, time_ms: float) -> float:
            """Each sample falls in the row or does not; and some work, such as a checkpoint, comes in bursts."""
            binomial = max(time_ms * sample_ms * (1 - time_ms / whole.all_ms), 0)
            rates = [part.ms.get(key, 0.0) / part.observed_ms for part in parts]
            return max(binomial, variance_of_mean(rates) * whole.observed_ms**2)

        rows = {key: Estimate(time_ms, variance(key, time_ms)) for key, time_ms in whole.ms.items()}
        if step is None:
            return RowTimes(rows, whole.observed_ms / ms(SECOND), sample_ms=sample_ms)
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
            return variance_of_mean(times) * steps**2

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


def batches(windows: Sequence[_Item]) -> list[Sequence[_Item]]:
    size = -(-len(windows) // _BATCHES) or 1
    return [windows[start : start + size] for start in range(0, len(windows), size)]


def variance_of_mean(values: Sequence[float]) -> float:
    if len(values) < 2:
        return 0.0
    mean = fmean(values)
    return math.fsum((value - mean) ** 2 for value in values) / (len(values) - 1) / len(values)
