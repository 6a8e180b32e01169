"""Where one thread's wall time went, with every moment in exactly one row.

The kernel says how long the thread ran, waited for a core and slept. Samples only say what each was made of.
"""

from collections import Counter

from opprofd.analysis.breakdown import activities
from opprofd.analysis.breakdown.activities import RUNNABLE, RUNNING, SLEEPING
from opprofd.analysis.breakdown.messages import read_rows
from opprofd.analysis.breakdown.model import Row, Slice, Times, add, rounded
from opprofd.analysis.breakdown.rows import rows_of
from opprofd.analysis.breakdown.slices.running import running_times
from opprofd.analysis.breakdown.slices.sleeping import sleeping_times, sleeps_of
from opprofd.analysis.breakdown.thread import KernelTimes, ThreadEvidence
from opprofd.analysis.breakdown.traced import traced_times
from opprofd.common.grouping import sum_by_key
from opprofd.protos.v1.window_pb2 import Window

__all__ = ["Row", "Slice", "activities", "breakdown_of", "slices_of"]


def breakdown_of(window: Window, slices: dict[Slice, int] | None = None) -> list[Row]:
    """Of one process's window, merged or not: its training thread, or else its main thread. Largest first.

    Whoever has the window's slices already may give them.
    """
    if window.breakdown and not (window.python.stacks and window.host_figures.threads):
        return read_rows(window)
    return rows_of(slices_of(window) if slices is None else slices, window)


def slices_of(window: Window) -> dict[Slice, int]:
    """The same time by whole stack, in nanoseconds that sum to the window's duration, or none without data."""
    if not (window.python.stacks or window.host_figures.threads or window.traced.operators):
        return {}
    thread = ThreadEvidence(window)
    if kernel := thread.kernel_times(thread.tid):
        slices = Counter(_by_state(thread, kernel))
        slices[Slice(activities.UNKNOWN, None)] += window.duration_ns - sum(kernel)
        return +slices
    times = _without_states(thread) if thread.wall_ns or not window.traced.operators else traced_times(thread)
    return _exactly(window.duration_ns, None, times)


def _by_state(thread: ThreadEvidence, kernel: KernelTimes) -> dict[Slice, int]:
    sleeps = sleeps_of(thread, kernel.sleep_ns)
    running = running_times(thread, kernel, sum_by_key((stack, ns) for (_, stack), ns in sleeps.items()))
    runnable = sum_by_key((thread.without_core(one, RUNNABLE), ns) for one, ns in running.items())
    return (
        _exactly(kernel.run_ns, RUNNING, running)
        | rounded(runnable or {Slice(activities.CORE, RUNNABLE): 1}, kernel.queue_ns)
        | _exactly(kernel.sleep_ns, SLEEPING, sleeping_times(thread, sleeps))
    )


def _without_states(thread: ThreadEvidence) -> Times:
    """The kernel's times are gone with a process that ended within its first window. The samples' stand in."""
    window = thread.window
    run_ns = sum(row.self_ns for row in window.native.lines if row.tid == thread.tid)
    run_ns = max(0, min(run_ns, window.duration_ns))
    sleep_ns = sum(row.wall_ns for row in window.waits if row.tid == thread.tid)
    sleeps = sleeps_of(thread, min(sleep_ns, window.duration_ns - run_ns) if sleep_ns else 0)
    asleep = sum_by_key((stack, ns) for (_, stack), ns in sleeps.items())
    run_ns = max(run_ns, round(sum(thread.wall_ns.values()) - sum(asleep.values())))
    times: Times = {}
    for part in (running_times(thread, KernelTimes(run_ns, 0, 0), asleep), sleeping_times(thread, sleeps)):
        add(times, sum_by_key((one._replace(state=None), ns) for one, ns in part.items()))
    return times


def _exactly(total_ns: int, state: str | None, times: Times) -> dict[Slice, int]:
    """What the samples leave unexplained is unknown."""
    missing_ns = total_ns - sum(times.values())
    if missing_ns > len(times):  # each may have lost a nanosecond to rounding
        add(times, {Slice(activities.UNKNOWN, state): missing_ns})
    return rounded(times, total_ns)
