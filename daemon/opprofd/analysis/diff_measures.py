"""One side of a comparison: what each operator, shape, line and kernel costs, and how sure that is."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from opprofd.analysis.profile import Profile
from opprofd.analysis.report import build_report
from opprofd.analysis.report.fields import ms, ratio
from opprofd.analysis.report.steps import step_summary
from opprofd.analysis.report.traced import CallRow, KernelRow
from opprofd.analysis.stacks import Frame, decode_stacks
from opprofd.analysis.tables.wording import shapes_text
from opprofd.analysis.units import SECOND
from opprofd.analysis.user_code import user_frame
from opprofd.analysis.windows import process_key
from opprofd.protos.v1.common_pb2 import ROLE_TRAINER, Timing
from opprofd.protos.v1.inspect_pb2 import SOURCE_STATE_OFF
from opprofd.protos.v1.window_pb2 import Steps, Window

_ONE_TIMING_ERROR = 0.02
"""The least relative error that a single timing, or an estimated step time, is taken to have."""
_BATCHES = 10


class Figure(NamedTuple):
    ms: float
    variance: float


class Line(NamedTuple):
    """Without the folder, which differs from one checkout to the next."""

    function: str
    file: str
    line: int

    @staticmethod
    def of(frame: Frame) -> "Line":
        return Line(frame.function, frame.file.rpartition("/")[2], frame.line)


@dataclass
class Pace:
    step: Figure
    method: str
    count: int


@dataclass
class Costs:
    """Time summed over the side's processes. Divided by `units`, it is the time for each step or second."""

    rows: Mapping[Hashable, Figure]
    units: float
    relative_error: float = 0.0
    """Of `units`."""
    sample_ms: float = 0.0
    """What one sample stands for, if these were sampled."""
    calls: Mapping[Hashable, int] | None = None


class Side:
    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.report = build_report(profile.totals)
        self._trainers = [w for w in profile.totals if w.process.role == ROLE_TRAINER] or profile.totals

    def pace(self, traced: bool) -> Pace | None:
        """The slowest trainer's, in the steps that ran under the profiler or in the others."""
        paces = [pace for window in self._trainers if (pace := self._pace_of(window, traced))]
        return max(paces, key=lambda pace: (pace.method == "counted", pace.step.ms), default=None)

    def _pace_of(self, total: Window, traced: bool) -> Pace | None:
        timing = total.steps.traced if traced else _untraced(total)
        if timing.count > 0 and timing.total_ns > 0:
            mean_ms = ms(timing.total_ns) / timing.count
            spread = summed_variance(timing.count, ms(timing.total_ns), ms(timing.min_ns), ms(timing.max_ns))
            step, method, count = Figure(mean_ms, spread / timing.count**2), "counted", timing.count
        elif not traced and (
            summary := step_summary([Window(steps=_estimate(total), duration_ns=total.duration_ns)])
        ):
            step = Figure(summary.mean_ms, (_ONE_TIMING_ERROR * summary.mean_ms) ** 2)
            method, count = summary.method, summary.count
        else:
            return None
        return Pace(
            step._replace(variance=max(step.variance, 0 if traced else self._drift(total))), method, count
        )

    def _drift(self, total: Window) -> float:
        """The variance of the mean step time, from stretches of the run: slow steps come in spells."""
        windows = [w for w in self.profile.history if process_key(w) == process_key(total)]
        size = max(len(windows) // _BATCHES, 1)
        batches = (windows[start : start + size] for start in range(0, len(windows), size))
        means = [statistics.fmean(found) for batch in batches if (found := list(_step_times(batch)))]
        return statistics.variance(means) / len(means) if len(means) > 1 else 0.0

    def sampled_operators(self, pace: Pace | None) -> Costs | None:
        rows = {row.name: row.sampled for row in self.report.operators if row.sampled}
        watched_ms = ms(sum(map(_native_ns, self._trainers)))
        times = {name: time.self_ms for name, time in rows.items()}
        return _sampled(
            times, sum(time.samples for time in rows.values()), sum(times.values()), watched_ms, pace
        )

    def sampled_lines(self, pace: Pace | None) -> Costs | None:
        wall_ns: Counter[Hashable] = Counter()
        samples = all_ns = 0
        for window in self._trainers:
            stacks = decode_stacks(window.stack_table)
            for row in (row for row in window.python.stacks if row.training):
                samples, all_ns = samples + row.samples, all_ns + row.wall_ns
                if frame := user_frame(stacks[row.stack]):
                    wall_ns[Line.of(frame)] += row.wall_ns
        return _sampled({line: ms(ns) for line, ns in wall_ns.items()}, samples, ms(all_ns), ms(all_ns), pace)

    def traced(self, key_of: Callable[[CallRow], Hashable]) -> Costs | None:
        rows = [
            (key, call, call.self_ms, call.total_ms) for call in self.report.calls if (key := key_of(call))
        ]
        return self._timed(rows)

    def kernels(self) -> Costs | None:
        return self._timed([(row.name, row, row.gpu_ms, row.gpu_ms) for row in self.report.kernels])

    def _timed(self, rows: Sequence[tuple[Hashable, CallRow | KernelRow, float, float]]) -> Costs | None:
        """Each row has its key, its own time, and the time with its callees, of which the spread is known."""
        if not rows or self.report.tracing is None:
            return None
        figures: dict[Hashable, Figure] = defaultdict(lambda: Figure(0.0, 0.0))
        calls: Counter[Hashable] = Counter()
        for key, row, own_ms, total_ms in rows:
            variance = (
                summed_variance(row.calls, total_ms, row.min_ms, row.max_ms) * ratio(own_ms, total_ms) ** 2
            )
            figures[key] = Figure(figures[key].ms + own_ms, figures[key].variance + variance)
            calls[key] += row.calls
        steps = self.report.tracing.steps
        return Costs(dict(figures), steps, _ONE_TIMING_ERROR / math.sqrt(max(steps, 1)), calls=calls)


def summed_variance(count: int, total_ms: float, min_ms: float, max_ms: float) -> float:
    """Of the sum of `count` timings: the most that their mean and extremes allow (Bhatia and Davis)."""
    mean_ms = ratio(total_ms, count)
    return count * max((max_ms - mean_ms) * (mean_ms - min_ms), (_ONE_TIMING_ERROR * mean_ms) ** 2)


def shape_key(call: CallRow) -> Hashable:
    return (call.operator, shapes_text(call.shapes)) if call.shapes else None


def _untraced(window: Window) -> Timing:
    counted, traced = window.steps.counted, window.steps.traced
    count, total_ns = counted.count - traced.count, counted.total_ns - traced.total_ns
    return Timing(count=count, total_ns=total_ns, min_ns=counted.min_ns, max_ns=counted.max_ns)


def _estimate(window: Window) -> Steps:
    steps = window.steps
    return Steps(estimated_microsteps=steps.estimated_microsteps, estimated_ns=steps.estimated_ns)


def _step_times(windows: Iterable[Window]) -> Iterable[float]:
    for window in windows:
        if (timing := _untraced(window)).count > 0:
            yield ms(timing.total_ns) / timing.count
        elif not window.steps.counted.count and (summary := step_summary([window])):
            yield summary.mean_ms


def _native_ns(window: Window) -> int:
    """The time in which operators were being sampled."""
    working = (s for s in window.sources if s.name == "native" and s.state != SOURCE_STATE_OFF)
    return sum(status.duration_ns for status in working)


def _sampled(
    times: Mapping[Any, float], samples: int, all_ms: float, watched_ms: float, pace: Pace | None
) -> Costs | None:
    if not times or min(samples, all_ms, watched_ms) <= 0:
        return None
    sample_ms = all_ms / samples
    # Binomial: each sample falls in the row or does not.
    rows = {key: Figure(time, max(time * sample_ms * (1 - time / all_ms), 0)) for key, time in times.items()}
    if pace is None:
        return Costs(rows, watched_ms / ms(SECOND), sample_ms=sample_ms)
    return Costs(rows, watched_ms / pace.step.ms, math.sqrt(pace.step.variance) / pace.step.ms, sample_ms)
