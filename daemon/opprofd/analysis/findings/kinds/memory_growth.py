"""A process's memory rises at a steady rate. Warming up, which levels off, is no leak."""

from collections.abc import Callable
from itertools import pairwise

from opprofd.analysis.classify.labels import is_operator
from opprofd.analysis.classify.rules import MODEL_PHASES, Activity
from opprofd.analysis.findings import thresholds
from opprofd.analysis.findings.evidence.hotspots import finding, function_at, hottest, who
from opprofd.analysis.findings.evidence.process_stats import JobStats, ProcessStats
from opprofd.analysis.window import end_unix_ns
from opprofd.common.units import SECOND, format_bytes, format_ms
from opprofd.protos.v1.verdict_pb2 import Finding
from opprofd.protos.v1.window_pb2 import Window

_ADVICE = (
    "Look for a list or cache that grows in every step, and for tensors kept with their graph "
    "(keep loss.item() or loss.detach()). --trace-memory shows allocations by operator."
)
_POINTS = 24
_FEWEST_POINTS = 5
_SUSPECT = 0.02


def find(trainer: ProcessStats, job: JobStats) -> Finding | None:
    kinds = [(trainer, "memory", _resident), (trainer, "GPU memory", _on_gpu)]
    kinds += [(helper, "memory", _resident) for helper in job.helpers(trainer)]
    for one, what, size in kinds:
        if grown := _growth(one, size):
            return _finding(one, what, *grown) if _keeps_stepping(trainer) else None
    return None


def _keeps_stepping(one: ProcessStats) -> bool:
    """Memory also rises while a job starts up or compiles, and all through one long forward pass."""
    if one.share(Activity.COMPILE) > _SUSPECT:
        return False
    if one.phases["backward"]:
        return all(third.phases["backward"] for third in one.thirds)
    if one.process.framework in ("torch", "paddle"):
        in_one_pass = one.phases["forward"] + one.phases["evaluation"]
        return in_one_pass < thresholds.ONE_PLACE and all(map(_computes, one.thirds))
    return True


def _computes(one: ProcessStats) -> bool:
    return one.phases["forward"] > 0 or any(is_operator(name) for name in one.operators or ())


def _resident(window: Window) -> float:
    """Without mapped files: reading through a memory-mapped data set is no leak."""
    return window.host_figures.rss_bytes.last - window.host_figures.file_rss_bytes.last


def _on_gpu(window: Window) -> float:
    return sum(gpu.process_memory_bytes.last for gpu in window.gpus)


def _growth(one: ProcessStats, size: Callable[[Window], float]) -> tuple[float, float, int] | None:
    """The first and last size and the time between them, if it grew all the way."""
    if one.duration_ns < thresholds.GROWTH_OBSERVED_NS:
        return None
    spacing_ns = max((end_unix_ns(one.windows[-1]) - end_unix_ns(one.windows[0])) // _POINTS, SECOND)
    points: list[tuple[int, float]] = []
    for window in one.windows:
        if (not points or end_unix_ns(window) - points[-1][0] >= spacing_ns) and size(window) > 0:
            points.append((end_unix_ns(window), size(window)))
    if len(points) < _FEWEST_POINTS:
        return None
    (start_ns, first), (end_ns, last) = points[0], points[-1]
    if last - first < max(thresholds.GROWTH_BYTES, first * thresholds.GROWTH_OF_SIZE):
        return None
    rises = [later > earlier for (_, earlier), (_, later) in pairwise(points)]
    rate = (last - first) / (end_ns - start_ns)
    # An allocator's pool rises in fits and starts, and warming up bends over.
    off_line = max(abs(first + rate * (at_ns - start_ns) - held) for at_ns, held in points) / (last - first)
    # Each reading also holds whatever the step had allocated at that moment.
    middle_ns, middle = points[len(points) // 2]
    earlier, later = (middle - first) / (middle_ns - start_ns), (last - middle) / (end_ns - middle_ns)
    unbent = later >= thresholds.GROWTH_KEPT_UP * earlier
    allowed = thresholds.GROWTH_OFF_LINE_UNBENT if unbent else thresholds.GROWTH_OFF_LINE
    straight = off_line <= allowed and sum(rises) >= thresholds.GROWTH_RISING * len(rises)
    return (first, last, end_ns - start_ns) if straight else None


def _finding(one: ProcessStats, what: str, first: float, last: float, duration_ns: int) -> Finding:
    a_minute = format_bytes((last - first) * 60 * SECOND / duration_ns)
    evidence = [f"from {format_bytes(first)} to {format_bytes(last)} in {format_ms(duration_ns / 1e6)}"]
    sites = one.sites(Activity.UNCLASSIFIED, Activity.FRAMEWORK, Activity.LOADING)
    spot = hottest({site: share for site, share in sites.items() if site.phase not in MODEL_PHASES})
    outside_model = spot and spot.share >= _SUSPECT and any(one.phases[phase] for phase in MODEL_PHASES)
    spot = spot if outside_model else None
    if spot and (line := spot.line):
        evidence.append(
            f"samples do not show who keeps it; the busiest line outside the model is {function_at(line)}"
        )
    message = f"the {what} of {who(one)} keeps growing, by {a_minute} a minute"
    return finding("memory_growth", one, None, message, spot, evidence, _ADVICE)
