"""Telling a wait for other ranks from a rank's own time."""

from collections.abc import Sequence
from typing import NamedTuple

from opprofd.analysis.breakdown import Slice, activities
from opprofd.analysis.breakdown.gpu_load import traced_load
from opprofd.analysis.breakdown.places import place_of
from opprofd.analysis.classify.matching import is_marked
from opprofd.analysis.classify.rules import Activity, Mark, Phase
from opprofd.analysis.findings import thresholds
from opprofd.analysis.findings.evidence.model import activity_of, user_path
from opprofd.analysis.findings.evidence.process_stats import ProcessStats
from opprofd.analysis.findings.rows import Rows
from opprofd.analysis.window.communication import exposed_ns
from opprofd.analysis.window.stacks import Stack
from opprofd.analysis.window.wording import runs_of
from opprofd.common.units import ratio

_MOST_LISTED = 16


def in_collectives(rows: Rows) -> Rows:
    """On the host. A collective on a GPU returns at once, and has no such rows."""
    own = rows - rows.doing(activities.CORE, activities.PROFILER)
    return own.doing(activities.COLLECTIVE) | own.in_phase(Phase.COMMUNICATION)


def collective_called(stack: Stack) -> str | None:
    """The public function through which it was entered, such as `barrier`."""
    names = (frame.function for frame in stack if activity_of(frame) is Activity.COLLECTIVE)
    return next((name for name in names if name.isidentifier() and not name.startswith("_")), None)


def is_bare_wait(row: Slice) -> bool:
    """Compiled code that the user's line calls has blocked, as `work.wait()` does. So does a lock's `acquire`."""
    blocked = row.state == activities.SLEEPING and row.waits_for in ("lock", None)
    unnamed = row.activity in (activities.LOCK, activities.UNKNOWN) and not is_marked(
        Mark.BLOCKED, *row.stack[-1:]
    )
    return blocked and unnamed and not place_of(row.stack).site.call


def unobserved(peers: Sequence[ProcessStats]) -> str:
    """The ranks of their job that are not among them, or nothing."""
    size, seen = max(one.process.world_size for one in peers), {one.rank for one in peers}
    seen.update(peers[0].unread_ranks)
    if None in seen or size <= len(seen):
        return ""
    if size > _MOST_LISTED:
        return f"{size - len(seen)} of the {size} ranks"
    absent = [rank for rank in range(size) if rank not in seen]
    return f"rank{'s' * (len(absent) > 1)} {runs_of(absent)}"


def how_many_observed(peers: Sequence[ProcessStats]) -> str:
    """Nothing if all are."""
    if not unobserved(peers):
        return ""
    size = max(one.process.world_size for one in peers)
    seen = len({one.rank for one in peers}.union(peers[0].unread_ranks))
    return f"only {seen:,} of {size:,} ranks {'is' if seen == 1 else 'are'} observed"


def waiting(one: ProcessStats) -> float:
    """The share of the host's time in which it may be waiting for other ranks."""
    return waits_of(one).share


def waits_of(one: ProcessStats) -> Rows:
    return waits_in(one.rows)


def waits_in(rows: Rows) -> Rows:
    """DDP waits for its gradients in the backward pass. With only phases to go by, all of that may be the wait."""
    unnamed = rows.doing(activities.UNKNOWN, activities.LOCK).where(
        lambda row: row.state != activities.RUNNING
    )
    bare = rows.doing(activities.LOCK).where(is_bare_wait)
    return in_collectives(rows) | rows.doing(activities.GPU) | unnamed.in_phase(Phase.BACKWARD) | bare


def only_waits(one: ProcessStats) -> bool:
    """It is in one wait from start to end, while another rank may only be evaluating or saving."""
    waits = waits_of(one)
    return waits.weight >= thresholds.ONE_PLACE and len(waits.by(user_path)) == 1 and not one.steps


def own_rows(one: ProcessStats) -> Rows:
    """What a rank would have to do alone, on a quiet host."""
    return one.rows - (waits_of(one) | one.rows.doing(activities.CORE, activities.PROFILER))


def is_trace_file(one: ProcessStats) -> bool:
    return bool(one.traced.traced.operators) and not one.phases


def in_traced_collectives(one: ProcessStats) -> float:
    """Gloo's run on threads of their own, and a trace lacks the wait for them. This is the share that can be one."""
    traced = one.traced.traced
    running = ratio(sum(row.transfer_ns for row in traced.collectives), traced.duration_ns)
    return min(running, (one.rows.doing(activities.UNKNOWN) | in_collectives(one.rows)).share)


class DeviceShares(NamedTuple):
    """Of the time from a rank's first traced kernel to its last."""

    span_ns: int
    step_ns: float | None
    compute: float
    exposed: float
    hidden: float
    idle: float


def device_shares(one: ProcessStats) -> DeviceShares | None:
    traced = one.traced.traced
    time, span_ns = traced.gpu_time, traced.gpu_time.busy_ns + traced.gpu_time.idle_ns
    if traced_load(one.traced) is None or time.communication_ns <= 0:
        return None
    step_ns = ratio(traced.gpu_steps.total_ns, traced.gpu_steps.count) or ratio(span_ns, traced.steps)
    parts = time.compute_ns, exposed_ns(one.traced), time.overlap_ns, time.idle_ns
    return DeviceShares(span_ns, step_ns if step_ns > 0 else None, *(ns / span_ns for ns in parts))
