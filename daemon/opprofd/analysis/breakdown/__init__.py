"""Where one thread's wall time went, with every moment in exactly one row.

The kernel says how long the thread ran, waited for a core and slept. Samples only say what each was made of.
"""

from collections import Counter

from opprofd.analysis.breakdown import activities
from opprofd.analysis.breakdown.model import Row, Slice, rounded
from opprofd.analysis.breakdown.rows import rows_of
from opprofd.analysis.breakdown.thread import Thread
from opprofd.analysis.classify.activity import classify
from opprofd.analysis.classify.rules import WAITS
from opprofd.protos.v1.window_pb2 import Window

__all__ = ["Row", "Slice", "activities", "breakdown_of", "slices_of"]


def breakdown_of(window: Window) -> list[Row]:
    """Of one process's window, merged or not: its training thread, or else its main thread. Largest first."""
    return rows_of(slices_of(window), window)


def slices_of(window: Window) -> dict[Slice, int]:
    """The same time by whole stack, in nanoseconds that sum to the window's duration."""
    thread, times = Thread(window), Counter[Slice]()
    run_ns, queue_ns, sleep_ns = thread.kernel_ns or (0, 0, 0)
    for state, total_ns in ((activities.RUNNING, run_ns), (activities.SLEEPING, sleep_ns)):
        asleep = state == activities.SLEEPING
        activity = activities.LOCK if asleep else activities.PYTHON
        weights: dict[Slice, float] = {
            Slice(activity, state, stack, site.phase, site.line): ns
            for stack, ns in thread.wall_ns.items()
            if ((site := classify(stack)).activity in WAITS) == asleep
        }
        times.update(rounded(weights, total_ns))
    times[Slice(activities.CORE, activities.RUNNABLE)] = queue_ns
    times[Slice(activities.UNKNOWN, None)] = window.duration_ns - times.total()
    return +times
