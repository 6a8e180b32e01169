"""A job's processes, as the ranks that the page can be narrowed to."""

from collections.abc import Sequence
from typing import NamedTuple

from opprofd.analysis.report.jobs import trainers_among
from opprofd.analysis.window import rank_of
from opprofd.common.grouping import group_by
from opprofd.protos.v1.window_pb2 import Window


class Rank(NamedTuple):
    id: str
    """Empty for the processes that belong to no rank, such as a launcher."""
    label: str
    trainer: Window
    totals: list[Window]


def ranks_of(totals: Sequence[Window]) -> list[Rank]:
    """The processes that --rank selects. A trainer without a rank stands alone, with its children."""
    trainers = sorted(trainers_among(totals), key=lambda one: (one.process.rank, one.host, one.process.pid))
    leaders = {_id(window): window for window in trainers}
    by_pid = {(window.host, window.process.pid): _id(window) for window in trainers}

    def owner(window: Window) -> str:
        if _id(window) in leaders:
            return _id(window)
        parent = by_pid.get((window.host, window.process.parent_pid), "")
        return parent if parent and rank_of(leaders[parent]) is None else ""

    members = group_by(totals, owner)
    ranks = [Rank(name, _label(leader), leader, members[name]) for name, leader in leaders.items()]
    return ranks + [Rank("", "", trainers[0], members[""])] * bool(members[""])


def _id(window: Window) -> str:
    rank = rank_of(window)
    return f"{window.process.pid}@{window.host}" if rank is None else str(rank)


def _label(window: Window) -> str:
    rank = rank_of(window)
    return f"pid {window.process.pid}" if rank is None else f"rank {rank}"
