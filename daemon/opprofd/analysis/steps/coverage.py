"""The part of a window that lies in no counted step, and what that means for milliseconds a step."""

from typing import NamedTuple

from opprofd.analysis.classify.user_code import IMPORT_MACHINERY
from opprofd.analysis.steps.counts import StepCount
from opprofd.analysis.window import spans_of
from opprofd.analysis.window.stacks import decode_stacks
from opprofd.common.units import SECOND
from opprofd.protos.v1.window_pb2 import Window

_MOSTLY_STEPPING = 0.8
_FINDING_THE_LOOP_NS = 8 * SECOND
_IMPORTING = 0.2
"""Of the time before the count began. With so much, the job was starting, and not stepping unseen."""


class Coverage(NamedTuple):
    startup_ns: int
    overdue_ns: int
    stretch: float | None
    """The whole time over that spent in steps. None if steps are too small a part of it to scale by."""


def coverage(window: Window, count: StepCount) -> Coverage:
    """Each period of counting begins and ends within a step, and that time is in no step's duration."""
    periods, stepping_ns = len(spans_of(window)), count.durations.total_ns
    edges_ns = 2 * periods * max(count.durations.max_ns, round(count.step_ns))
    overdue_ns = count.observed_ns - stepping_ns - edges_ns
    overdue_ns = overdue_ns if overdue_ns > max(SECOND, edges_ns) else 0
    unseen_ns = window.duration_ns - max(count.observed_ns, stepping_ns) - periods * round(count.step_ns)
    starts = unseen_ns > SECOND and _importing_ns(window) >= _IMPORTING * unseen_ns
    startup_ns = unseen_ns if starts else 0
    doubtful_ns = overdue_ns + max(unseen_ns - startup_ns - periods * _FINDING_THE_LOOP_NS, 0)
    rest_ns = window.duration_ns - startup_ns - overdue_ns
    if stepping_ns < _MOSTLY_STEPPING * (stepping_ns + doubtful_ns) or rest_ns <= 0:
        return Coverage(startup_ns, overdue_ns, None)
    return Coverage(startup_ns, overdue_ns, window.duration_ns / rest_ns)


def _importing_ns(window: Window) -> int:
    if not window.stack_table.stacks:  # a recording's blocks are compared without theirs
        return 0
    stacks = decode_stacks(window.stack_table)
    return sum(
        row.wall_ns
        for row in window.python.stacks
        if row.training and any(frame.file.startswith(IMPORT_MACHINERY) for frame in stacks[row.stack])
    )
