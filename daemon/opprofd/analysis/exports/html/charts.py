"""What the page draws over time."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from opprofd.analysis.report import Report
from opprofd.analysis.report.processes import process_row
from opprofd.analysis.steps.counts import best_counter, count_by
from opprofd.analysis.window import end_unix_ns
from opprofd.common.units import MS
from opprofd.protos.v1.window_pb2 import Window

_MAX_SINGLE_STEPS = 1000
_ENOUGH_POINTS = 30


class Chart(Struct):
    title: str
    note: str
    kind: str
    points: list[tuple[float, float]]
    """Milliseconds from the report's start, and the value."""


def charts(report: Report, history: Sequence[Window]) -> list[Chart]:
    if not history or not report.processes:
        return []
    start_ns = min(window.start_unix_ns for window in history)
    first = report.processes[0]
    windows = [window for window in history if (window.host, window.process.pid) == (first.host, first.pid)]
    rows = [((end_unix_ns(window) - start_ns) / MS, process_row(window)) for window in windows]
    whose = f"pid {first.pid}" if first.rank is None else f"rank {first.rank}"
    load = [(point.offset_ms, point.gpu_utilization) for point in report.timeline]
    whole_devices = any(gpu.device_level_only for gpu in report.gpus)
    drawn = [
        _steps(report, windows, start_ns),
        _chart("GPU load", "device-level" if whole_devices else "mean of the job's GPUs", "share", load),
        _chart("CPU", f"cores, {whose}", "number", ((at, row.cpu) for at, row in rows)),
        _chart("Memory", f"resident, {whose}", "bytes", ((at, row.rss_bytes) for at, row in rows)),
    ]
    return [chart for chart in drawn if len(chart.points) > 1]


def _steps(report: Report, windows: Sequence[Window], start_ns: int) -> Chart:
    """A short profile has few intervals, so there each step is drawn."""
    means = [(point.offset_ms, point.step_ms) for point in report.timeline]
    counter = best_counter(windows)
    counts = [count_by(counter, window) for window in windows] if counter else []
    unit = report.steps.unit if report.steps else ""
    steps = [run for count in counts if count and count.counter.unit == unit for run in count.runs()]
    if len(means) < _ENOUGH_POINTS and len(means) < len(steps) <= _MAX_SINGLE_STEPS:
        points = (((step.end_unix_ns - start_ns) / MS, step.duration_ns / step.steps / MS) for step in steps)
        return _chart("Step time", "each counted step", "time", points)
    return _chart("Step time", f"mean, {report.steps.method}" if report.steps else "mean", "time", means)


def _chart(title: str, note: str, kind: str, points: Iterable[tuple[float, float | None]]) -> Chart:
    return Chart(title, note, kind, sorted((max(at, 0), value) for at, value in points if value is not None))
