"""A process's memory rises at a steady rate. Warming up, which levels off, is no leak."""

from collections.abc import Callable
from itertools import pairwise

from opprofd.analysis.findings import thresholds
from opprofd.analysis.findings.activity import MODEL_PHASES, Activity
from opprofd.analysis.findings.blame import finding, hottest, line_of, only, place, who
from opprofd.analysis.findings.job import Job
from opprofd.analysis.findings.stretch import Stretch
from opprofd.analysis.units import SECOND, format_bytes, format_ms
from opprofd.analysis.windows import end_unix_ns
from opprofd.protos.v1.verdict_pb2 import Finding
from opprofd.protos.v1.window_pb2 import Window

_ADVICE = (
    "Look for a list or cache that grows in every step, and for tensors kept with their graph "
    "(keep loss.item() or loss.detach()). --trace-memory shows allocations by operator."
)
_POINTS = 24
_SUSPECT = 0.02


def find(trainer: Stretch, job: Job) -> Finding | None:
    # Activations pile up all through one long forward pass.
    if trainer.phases["forward"] and not _keeps_stepping(trainer):
        return None
    kinds = [(trainer, "memory", _resident), (trainer, "GPU memory", _on_gpu)]
    kinds += [(helper, "memory", _resident) for helper in job.helpers(trainer)]
    for one, what, size in kinds:
        if grown := _growth(one, size):
            return _finding(one, what, *grown)
    return None


def _keeps_stepping(one: Stretch) -> bool:
    if one.phases["backward"]:
        return all(third.phases["backward"] for third in one.thirds)
    return sum(window.steps.estimated_microsteps > 0 for window in one.windows) > 1 or one.phases["other"] > 0


def _resident(window: Window) -> float:
    return window.host_figures.rss_bytes.last


def _on_gpu(window: Window) -> float:
    return sum(gpu.process_memory_bytes.last for gpu in window.gpus)


def _growth(one: Stretch, size: Callable[[Window], float]) -> tuple[float, float, int] | None:
    """The first and last size and the time between them, if it grew all the way."""
    if one.duration_ns < thresholds.GROWTH_OBSERVED_NS:
        return None
    spacing_ns = max((end_unix_ns(one.windows[-1]) - end_unix_ns(one.windows[0])) // _POINTS, SECOND)
    points: list[tuple[int, float]] = []
    for window in one.windows:
        if (not points or end_unix_ns(window) - points[-1][0] >= spacing_ns) and size(window) > 0:
            points.append((end_unix_ns(window), size(window)))
    if len(points) < 4:
        return None
    (start_ns, first), (end_ns, last) = points[0], points[-1]
    if last - first < max(thresholds.GROWTH_BYTES, first * thresholds.GROWTH_OF_SIZE):
        return None
    rises = [later > earlier for (_, earlier), (_, later) in pairwise(points)]
    marks = [points[round(third * (len(points) - 1) / 3)] for third in range(4)]
    slowest = min(
        (later - earlier) / (to_ns - from_ns) for (from_ns, earlier), (to_ns, later) in pairwise(marks)
    )
    kept_up = slowest >= thresholds.GROWTH_KEPT_UP * (last - first) / (end_ns - start_ns)
    return (
        (first, last, end_ns - start_ns)
        if kept_up and sum(rises) >= thresholds.GROWTH_RISING * len(rises)
        else None
    )


def _finding(one: Stretch, what: str, first: float, last: float, duration_ns: int) -> Finding:
    a_minute = format_bytes((last - first) * 60 * SECOND / duration_ns)
    evidence = [f"from {format_bytes(first)} to {format_bytes(last)} in {format_ms(duration_ns / 1e6)}"]
    sites = only(one.training, Activity.PLAIN, Activity.FRAMEWORK, Activity.LOADING)
    spot = hottest({site: share for site, share in sites.items() if site.phase not in MODEL_PHASES})
    line = line_of(spot) if spot and spot.share >= _SUSPECT else None
    if line:
        evidence.append(
            f"samples do not show who keeps it; the busiest line outside the model is {place(line)}"
        )
    message = f"the {what} of {who(one)} keeps growing, by {a_minute} a minute"
    return finding("memory_growth", one, None, message, line, evidence, _ADVICE)
