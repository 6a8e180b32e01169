"""Step times, and the readings over time that charts draw."""

from collections.abc import Sequence

from msgspec import Struct

from opprofd.analysis.window import end_unix_ns, mean, present_ms
from opprofd.common.grouping import group_by
from opprofd.common.units import SECOND, ms
from opprofd.protos.v1.common_pb2 import Timing
from opprofd.protos.v1.window_pb2 import Window

MICROSTEPS = 1_000_000
"""In one step: an estimate is a fraction of steps, and windows hold only integers."""

_TIMELINE_POINTS = 600


class Spread(Struct):
    avg: float
    min: float
    max: float


class Timer(Struct):
    """Paddle's timer figures: the costs in milliseconds, ips in steps a second."""

    reader_cost: Spread | None
    batch_cost: Spread
    ips: Spread


class StepSummary(Struct):
    method: str
    count: int
    traced: int
    mean_ms: float
    min_ms: float | None = None
    max_ms: float | None = None
    timer: Timer | None = None


class TimelinePoint(Struct):
    offset_ms: float
    """From the report's start to the end of this interval."""
    step_ms: float | None
    gpu_utilization: float | None


def step_summary(windows: Sequence[Window]) -> StepSummary | None:
    """The slowest process's steps. Counted ones are preferred to estimated ones."""
    summaries = [summary for summary in map(_steps_of, windows) if summary]
    return max(summaries, key=lambda summary: (summary.method == "counted", summary.mean_ms), default=None)


def _steps_of(window: Window) -> StepSummary | None:
    steps, counted = window.steps, window.steps.counted
    if counted.count and counted.total_ns:
        batch = _spread(counted)
        per_second = Spread(*(ms(SECOND) / (cost or batch.avg) for cost in (batch.avg, batch.max, batch.min)))
        timer = Timer(_spread(steps.reader) if steps.reader.count else None, batch, per_second)
        extremes = present_ms(counted, "min_ns"), present_ms(counted, "max_ns")
        return StepSummary("counted", counted.count, window.traced.steps, batch.avg, *extremes, timer)
    return estimated_steps(window)


def estimated_steps(window: Window) -> StepSummary | None:
    steps = window.steps
    if steps.estimated_microsteps and steps.estimated_ns:
        mean_ns = steps.estimated_ns * MICROSTEPS / steps.estimated_microsteps
        return StepSummary("estimated", round(window.duration_ns / mean_ns), 0, ms(round(mean_ns)))
    return None


def _spread(timing: Timing) -> Spread:
    return Spread(ms(timing.total_ns) / timing.count, ms(timing.min_ns), ms(timing.max_ns))


def timeline(history: Sequence[Window], start_unix_ns: int) -> list[TimelinePoint]:
    """At most 600 points: the mean step time and the mean GPU load of the windows that ended there."""
    span_ns = max(map(end_unix_ns, history), default=start_unix_ns) - start_unix_ns
    width_ns = max(span_ns // _TIMELINE_POINTS + 1, SECOND // 2)
    buckets = group_by(history, lambda window: (end_unix_ns(window) - start_unix_ns) // width_ns)
    points = []
    for _, windows in sorted(buckets.items()):
        steps = [summary.mean_ms for summary in map(_steps_of, windows) if summary]
        loads = [load for w in windows for gpu in w.gpus if (load := mean(gpu.utilization)) is not None]
        if steps or loads:
            offset_ms = ms(max(map(end_unix_ns, windows)) - start_unix_ns)
            points.append(TimelinePoint(offset_ms, _average(steps), _average(loads)))
    return points


def _average(values: list[float]) -> float | None:
    return sum(values) / len(values) if values else None


def untraced_steps(window: Window) -> Timing:
    counted, traced = window.steps.counted, window.steps.traced
    count, total_ns = counted.count - traced.count, counted.total_ns - traced.total_ns
    return Timing(count=count, total_ns=total_ns, min_ns=counted.min_ns, max_ns=counted.max_ns)
