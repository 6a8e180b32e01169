"""Time in lines that no library frame explains: is it interpreting, sleeping or writing?

A call of a C function leaves no frame, so a matrix product, `time.sleep` and a Python loop all look alike
in a stack. The kernel's and the native sampler's figures tell them apart.
"""

from opprofd.analysis.classify.labels import PYTHON
from opprofd.analysis.classify.rules import WAITS, Activity
from opprofd.analysis.findings import thresholds
from opprofd.analysis.findings.evidence.hotspots import Hotspot, hottest
from opprofd.analysis.findings.evidence.process_stats import ProcessStats
from opprofd.common.units import SECOND

_EXPLAIN_SLEEP = (
    *WAITS,
    Activity.COLLECTIVE,
    Activity.GPU_SYNC,
    Activity.CHECKPOINT,
    Activity.COMPILE,
    Activity.PROFILER,
)


def unclassified_spot(one: ProcessStats) -> Hotspot | None:
    return hottest(one.sites(Activity.UNCLASSIFIED))


def interpreting(one: ProcessStats) -> float:
    """The share of time for which the training thread ran Python, in any line."""
    if one.operators is not None:
        return max(one.as_wall(one.operators.get(PYTHON, 0.0)) - one.share(Activity.PROFILER), 0.0)
    # Operators release the GIL.
    return sum((one.gil(training=True) or {}).values())


def blocked(one: ProcessStats) -> float:
    """The share of time for which the training thread slept in an unclassified line."""
    if one.asleep is None:
        return 0.0
    # A backward pass sleeps while other ranks, or the autograd threads of a GPU, are at work.
    elsewhere = one.phases["backward"] if one.rank is not None or one.gpus else 0.0
    others_hold_gil = sum((one.gil(training=False) or {}).values())
    unexplained = one.asleep - one.share(*_EXPLAIN_SLEEP, Activity.LOADING) - elsewhere - others_hold_gil
    # Or it sleeps while a pool of native threads computes for it.
    pool = max((one.cpu or 0.0) - (one.running or 0.0), 0.0)
    return max(min(unexplained - pool, one.share(Activity.UNCLASSIFIED)), 0.0)


def written_bytes_a_second(one: ProcessStats) -> float:
    return (one.rate(lambda window: window.host_figures.write_bytes) or 0.0) * SECOND


def writing(one: ProcessStats) -> float:
    """The share of the busiest unclassified function, if the process writes much and no library call does it."""
    spot = unclassified_spot(one)
    if not spot or spot.site.phase != "other" or one.share(Activity.CHECKPOINT):
        return 0.0
    if written_bytes_a_second(one) < thresholds.CHECKPOINT_BYTES_A_SECOND:
        return 0.0
    in_kernel = one.as_wall(one.rate(lambda window: window.host_figures.system_cpu_ns) or 0.0)
    return spot.share if in_kernel + blocked(one) >= spot.share * thresholds.CHECKPOINT_IN_KERNEL else 0.0
