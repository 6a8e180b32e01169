"""Whether a process stayed in one place during a window, and for how long it has."""

from collections import Counter
from collections.abc import Hashable, Sequence

from opprofd.analysis.classify.labels import is_operator
from opprofd.analysis.classify.matching import meaning_of
from opprofd.analysis.classify.rules import MODEL_PHASES, OPERATOR, Activity, Mark
from opprofd.analysis.findings import thresholds
from opprofd.analysis.findings.evidence.hotspots import function_of
from opprofd.analysis.findings.evidence.process_stats import ProcessStats, SiteCache, has_operators
from opprofd.analysis.steps.counts import OPTIMIZER_STEP, Origin, counts_in, watched_loops
from opprofd.common.grouping import sum_by_key
from opprofd.protos.v1.window_pb2 import Window

_IDLE = "idle"


def stall_location(window: Window, cache: SiteCache) -> Hashable | None:
    """Equal for windows in which the training thread stayed in the same place, and None if it made progress."""
    names = (row.name for row in window.native.operators if row.self_ns > 0 and is_operator(row.name))
    operators = sum(Mark.SPINS not in meaning_of(OPERATOR, name).marks for name in names)
    # When a GPU's queue is full, the host spins inside whichever operator comes next.
    if operators > any(gpu.used_by_process for gpu in window.gpus):
        return None
    if _steps_ended(window, computes=operators > 0):
        return None
    rows = (row for row in window.python.stacks if row.training and row.wall_ns > 0)
    wall = Counter(sum_by_key((cache.sites(window)[row.stack], row.wall_ns) for row in rows))
    if not wall:
        return _location_without_stacks(window)
    site, wall_ns = wall.most_common(1)[0]
    # A loop that spins moves between the lines of one function.
    function = site.path[:-1], function_of(site.line)
    if any(other.phase != site.phase and other.phase in MODEL_PHASES for other in wall):
        return None
    one_call = wall_ns >= thresholds.IN_ONE_CALL * wall.total()
    if site.activity is not Activity.UNCLASSIFIED:
        return (site.path, site.activity) if one_call else None
    spins = bool(window.native.operators) and all(
        (s.path[:-1], function_of(s.line)) == function for s in wall
    )
    return function if one_call or spins else None


def _steps_ended(window: Window, computes: bool) -> bool:
    """A watched line may be that of a loop which only polls, so its runs are no progress without operators."""
    return any(
        count.has_steps and (computes or count.stack is None or count.counter.unit == OPTIMIZER_STEP)
        for count in (*counts_in(window), *watched_loops(window, inner=True))
        if count.counter.origin is not Origin.ESTIMATE
    )


def same_location(one: Hashable | None, other: Hashable | None) -> bool:
    """A window without stacks, in which the process slept, fits any place."""
    return one is not None and other is not None and (one == other or _IDLE in (one, other))


def _location_without_stacks(window: Window) -> Hashable | None:
    host = window.host_figures
    if len(window.python.phases) > 1:
        return None
    if host.observed_ns:
        cpu_ns = host.user_cpu_ns + host.system_cpu_ns
        return _IDLE if cpu_ns < thresholds.ASLEEP_CPU * host.observed_ns else None
    if has_operators(window):
        cpu_ns = sum(row.self_ns for row in window.native.operators)
        return _IDLE if cpu_ns < thresholds.IDLE_CPU * window.duration_ns else None
    return None


def time_stalled(one: ProcessStats, windows: Sequence[Window]) -> ProcessStats | None:
    """The last of `windows` for as long as they show one place."""
    place: Hashable | None = None
    count = 0
    for window in reversed(windows):
        # The stub of a window that a detach leaves may hold no sample at all.
        if not count and window.last and not window.python.stacks and window.duration_ns < thresholds.STUB_NS:
            windows = windows[:-1]
            continue
        here = stall_location(window, one.cache)
        if here is None or (count and not same_location(here, place)):
            break
        place, count = place if count and here == _IDLE else here, count + 1
    return one.during(windows[-count:]) if count else None
