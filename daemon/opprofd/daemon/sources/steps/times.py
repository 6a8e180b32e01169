"""From the moments at which steps began and ended to a window's StepTimes."""

import time
from collections.abc import Sequence

from opprofd.common.units import MS
from opprofd.daemon.sources.base import now_ns
from opprofd.protos.v1.window_pb2 import StepTimes

_SHORTEST_RUN_NS = 50 * MS
_MOST_RUNS = 120
_TO_UNIX_NS = now_ns() - time.monotonic_ns()

Step = tuple[int, int]
"""Its start and its end, on the monotonic clock."""


def write_steps(times: StepTimes, steps: Sequence[Step], observed_ns: int) -> None:
    """`steps` are in order, but need not abut. `times` is empty."""
    times.observed_ns = observed_ns
    if not steps:
        return
    durations, timing = [end - start for start, end in steps], times.durations
    timing.count, timing.total_ns = len(durations), sum(durations)
    timing.min_ns, timing.max_ns = min(durations), max(durations)
    enough_ns = max(_SHORTEST_RUN_NS, timing.total_ns // _MOST_RUNS)
    run_start, run_end, count = steps[0][0], steps[0][0], 0
    for start, end in steps:
        if count and (start != run_end or max(run_end - run_start, end - start) >= enough_ns):
            times.run_series.add(
                end_unix_ns=run_end + _TO_UNIX_NS, duration_ns=run_end - run_start, steps=count
            )
            run_start, count = start, 0
        run_end, count = end, count + 1
    times.run_series.add(end_unix_ns=run_end + _TO_UNIX_NS, duration_ns=run_end - run_start, steps=count)
