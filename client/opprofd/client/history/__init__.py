"""Reading the daemons' history as one Profile, on this machine's clock."""

from collections.abc import Callable, Collection, Sequence

from opprofd.analysis.loading.checks import check_found
from opprofd.analysis.loading.times import is_offset, time_range
from opprofd.analysis.profile import Profile
from opprofd.analysis.report.processes import NodeRow
from opprofd.client.fleet import Fleet
from opprofd.client.history.node_part import NodePart, StreamId
from opprofd.client.history.progress import Progress, Shares
from opprofd.client.jobs import FleetJob, merge_jobs
from opprofd.common.errors import NotFoundError, OpprofdError
from opprofd.common.units import MS, SECOND

_NODES_TOLD_APART = 4
_JOB_MARGIN_NS = 600 * SECOND


def read_history(
    fleet: Fleet,
    job: str | None = None,
    since: str | int | None = None,
    until: str | int | None = None,
    ranks: Collection[int] = (),
    progress: Progress | None = None,
    addresses: Collection[str] | None = None,
) -> Profile:
    """The times are as --since and --until take them, or Unix nanoseconds.

    What a report needs is read at once. Single windows and traced events come when they are asked for, so the fleet
    must still be open then. Nodes that fail are in the profile's `nodes` and `notes`, and if all fail, it raises.
    With `addresses`, only those of the fleet's daemons are asked.
    """
    shares = Shares(progress)
    nodes = (node for node in fleet.nodes if addresses is None or node.client.address in addresses)
    parts = [NodePart(node, shares) for node in nodes]
    _on_each(fleet, parts, lambda part: part.survey(job))
    parts = [part for part in parts if part.node in fleet.nodes]  # it drops a pod's second address
    listed = _choose(fleet, parts, job) if job else None
    name = f"job {listed.id if listed else job}" if job else _history_of(parts)
    holders = [part for part in parts if part.span and not part.error]
    spans = [part.span for part in holders if part.span and (part.jobs is not None or not listed)]
    if not spans:
        raise _with_failures(
            NotFoundError(f"{name} holds no windows", "`opprofd jobs` lists what is kept"), parts
        )
    span = min(start for start, _ in spans), max(end for _, end in spans)
    period = time_range(since, until, span, last_day=True)

    shares.nodes = len(holders)
    # An old daemon would go through all its history for a job, whose ranks ran at the same time as the others.
    around = max(period[0], span[0] - _JOB_MARGIN_NS), min(period[1], span[1] + _JOB_MARGIN_NS)
    _on_each(
        fleet, holders, lambda part: part.read(around if listed and part.jobs is None else period, ranks)
    )
    found = _distinct([part for part in holders if not part.error])
    shares.nodes = len(found)
    try:
        if job and not listed and not any(part.ends or part.ranks for part in holders):
            raise NotFoundError(f"the daemons have no window of {name} in that time", "try without --job")
        missing = check_found(
            name, bool(found), period, span, ranks, {r for part in holders for r in part.ranks}
        )
    except NotFoundError as error:
        raise _with_failures(error, parts) from None
    notes = [
        *_failures(parts),
        *(f"{part.address}: {note}" for part in found for note in part.notes),
        *missing,
    ]
    if any(part.jobs is None and part.span in spans for part in holders) and any(
        map(is_offset, (since, until))
    ):
        notes.append(
            "an old daemon cannot say when jobs ran, so offsets count from its oldest window or from now"
        )
    return Profile([("", part) for part in found], name, notes, list(map(_row, parts)))


def _on_each(fleet: Fleet, parts: Sequence[NodePart], call: Callable[[NodePart], None]) -> None:
    """Notes each one's error, and raises if there is nothing else."""
    chosen = {part.address: part for part in parts}
    errors = fleet.each(
        lambda node: call(chosen[node.client.address]) if node.client.address in chosen else None
    )
    for part in parts:
        part.error = errors.get(part.address)
    if (first := parts[0].error) and all(part.error for part in parts):
        if len(parts) == 1:
            raise first
        cause = f"none of the {len(parts)} daemons gave its history; {parts[0].address}: {first.cause}"
        raise type(first)(cause, first.remedy)


def _choose(fleet: Fleet, parts: Sequence[NodePart], job: str) -> FleetJob | None:
    """Narrows each node to the one job that is meant. None if only a daemon that lists no jobs may have it."""
    lists = {part.address: part.jobs for part in parts if part.jobs is not None}
    if not any(lists.values()):
        if any(part.jobs is None and not part.error for part in parts):
            return None
        fleet.jobs().one(job)  # which says what jobs there are
    listed = merge_jobs(lists).one(job)
    for part in parts:
        if part.jobs is not None:
            part.choose([listed.parts[part.address]] if part.address in listed.parts else [])
    return listed


def _distinct(parts: Sequence[NodePart]) -> list[NodePart]:
    """Those with windows. A daemon that was named by two addresses counts once."""
    seen: set[StreamId] = set()
    found = []
    for part in parts:
        if part.ends.keys() - seen:
            found.append(part)
            seen |= part.ends.keys()
    return found


def _history_of(parts: Sequence[NodePart]) -> str:
    return f"the history of {parts[0].address if len(parts) == 1 else f'{len(parts)} daemons'}"


def _failures(parts: Sequence[NodePart]) -> list[str]:
    failed = [part for part in parts if part.error]
    notes = [f"left out {part.address}: {part.error}" for part in failed[:_NODES_TOLD_APART]]
    if rest := [part.address for part in failed[_NODES_TOLD_APART:]]:
        notes.append(f"also left out {', '.join(rest)}")
    return notes


def _with_failures(error: OpprofdError, parts: Sequence[NodePart]) -> OpprofdError:
    """What was looked for may be on those nodes."""
    return type(error)("; ".join([error.cause, *_failures(parts)]), error.remedy)


def _row(part: NodePart) -> NodeRow:
    node, error = part.node, part.error
    return NodeRow(
        part.address, node.host or None, not error, error.cause if error else None, node.clock_offset_ns / MS
    )
