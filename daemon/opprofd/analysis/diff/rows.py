"""The rows that a comparison matches up, from sampled windows and from a traced report."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from opprofd.analysis.classify.user_code import user_frame
from opprofd.analysis.report import Report
from opprofd.analysis.report.operators import TracedTime
from opprofd.analysis.report.traced import CallRow, KernelRow
from opprofd.analysis.window.stacks import Frame, decode_stacks
from opprofd.analysis.window.wording import file_label, shapes_text
from opprofd.common.units import ms, ratio
from opprofd.protos.v1.common_pb2 import ROLE_TRAINER
from opprofd.protos.v1.inspect_pb2 import SOURCE_STATE_OFF
from opprofd.protos.v1.window_pb2 import Window

ONE_TIMING_ERROR = 0.02
"""The least relative error that a single timing is taken to have."""


class TimedRow(NamedTuple):
    key: Hashable
    calls: int
    ms: float
    variance: float


class SourceLine(NamedTuple):
    """Without folders, which differ from one checkout to the next, but for those that tell namesakes apart."""

    function: str
    file: str
    line: int

    @staticmethod
    def of(frame: Frame) -> "SourceLine":
        return SourceLine(frame.function, file_label(frame.file), frame.line)


class SampleTotals(NamedTuple):
    ms: dict[Hashable, float]
    samples: int
    all_ms: float
    """What all the samples stand for."""
    observed_ms: float
    """How long the trainers were sampled, summed over them."""


def operator_samples(windows: Sequence[Window], has_trainers: bool) -> SampleTotals:
    times: dict[Hashable, float] = defaultdict(float)
    samples = observed_ns = 0
    for window in windows:
        for row in window.native.operators:
            times[row.name] += ms(row.self_ns)
            samples += row.samples
        if window.process.role == ROLE_TRAINER or not has_trainers:
            working = (s for s in window.sources if s.name == "native" and s.state != SOURCE_STATE_OFF)
            observed_ns += sum(status.duration_ns for status in working)
    return SampleTotals(times, samples, sum(times.values()), ms(observed_ns))


def line_samples(windows: Sequence[Window], has_trainers: bool) -> SampleTotals:
    times: dict[Hashable, float] = defaultdict(float)
    samples = all_ns = 0
    for window in (w for w in windows if w.process.role == ROLE_TRAINER or not has_trainers):
        stacks = decode_stacks(window.stack_table)
        for row in (row for row in window.python.stacks if row.training):
            samples, all_ns = samples + row.samples, all_ns + row.wall_ns
            if frame := user_frame(stacks[row.stack]):
                times[SourceLine.of(frame)] += ms(row.wall_ns)
    return SampleTotals(times, samples, ms(all_ns), ms(all_ns))


SAMPLED_TABLES = {"operators": operator_samples, "lines": line_samples}


def operator_timings(report: Report) -> Iterator[TimedRow]:
    by_site: dict[str, float] = defaultdict(float)  # calls from one place with one shape ought to be alike
    for call in report.calls:
        by_site[call.operator] += _timed(None, call.self_ms, call.total_ms, call).variance
    for row in report.operators:
        if (time := row.traced) and time.calls:
            timed = _timed(row.name, time.self_ms, time.total_ms, time)
            yield timed._replace(variance=by_site.get(row.name, timed.variance))


def shape_timings(report: Report) -> Iterator[TimedRow]:
    for call in (call for call in report.calls if call.shapes):
        yield _timed((call.operator, shapes_text(call.shapes)), call.self_ms, call.total_ms, call)


def line_timings(report: Report) -> Iterator[TimedRow]:
    for call in report.calls:
        if call.user_frame:
            yield _timed(SourceLine.of(call.user_frame), call.self_ms, call.total_ms, call)


def kernel_timings(report: Report) -> Iterator[TimedRow]:
    return (_timed(row.name, row.gpu_ms, row.gpu_ms, row) for row in report.kernels)


TRACED_TABLES = {
    "operators": operator_timings,
    "shapes": shape_timings,
    "lines": line_timings,
    "kernels": kernel_timings,
}


def _timed(key: Hashable, own_ms: float, total_ms: float, row: TracedTime | CallRow | KernelRow) -> TimedRow:
    """The variance is for when there are no steps to compare: the slowest call may have been an accident."""
    outlier_ms = row.max_ms - ratio(total_ms, row.calls)
    variance = min(summed_variance(row.calls, total_ms, row.min_ms, row.max_ms), (outlier_ms / 3) ** 2)
    return TimedRow(key, row.calls, own_ms, variance * ratio(own_ms, total_ms) ** 2)


def summed_variance(count: int, total_ms: float, min_ms: float, max_ms: float) -> float:
    """Of the sum of `count` timings: the most that their mean and extremes allow (Bhatia and Davis)."""
    mean_ms = ratio(total_ms, count)
    return count * max((max_ms - mean_ms) * (mean_ms - min_ms), (ONE_TIMING_ERROR * mean_ms) ** 2)
