"""One job's part of the page's data: what is said of its whole run, and each rank's reports over time."""

from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import msgspec

from opprofd.analysis.exports.html.data.part import Part, limit_data, part_of
from opprofd.analysis.exports.html.data.plan import Plan, plan_of
from opprofd.analysis.exports.html.data.ranks import Rank, ranks_of
from opprofd.analysis.exports.html.data.stacks import Tree
from opprofd.analysis.report import Report
from opprofd.analysis.report.jobs import trainers_among
from opprofd.analysis.steps.counts import best_counter, count_by
from opprofd.analysis.views import overview
from opprofd.analysis.window import process_key, rank_of, spans_of, union
from opprofd.analysis.window.merge import merge
from opprofd.analysis.window.names import FullNames
from opprofd.analysis.window.streams import Stream, Totals
from opprofd.common.grouping import group_by
from opprofd.common.units import MS, SECOND, ms
from opprofd.protos.v1.common_pb2 import ROLE_TRAINER
from opprofd.protos.v1.window_pb2 import Window

ROWS_IN_A_TABLE = 500_000
"""In all of its parts together."""
FEWEST_ROWS, MOST_ROWS = 40, 2000
_MOST_SINGLE_STEPS = 1000
_MOST_RANKS_WITH_SINGLE_STEPS = 16
_SHORTEST_GAP_NS = 2 * SECOND

_Made = TypeVar("_Made")
_Piece = tuple[Stream, int, int]


class Memory:
    """Keeps what the last page was made from, for the next."""

    def __init__(self) -> None:
        self._before: dict[Hashable, Any] = {}
        self._now: dict[Hashable, Any] = {}

    def get(self, key: Hashable, make: Callable[[], _Made]) -> _Made:
        if key not in self._now:
            self._now[key] = self._before[key] if key in self._before else make()
        return self._now[key]  # type: ignore[no-any-return]

    def __contains__(self, key: Hashable) -> bool:
        return key in self._before

    def forget_unused(self) -> None:
        self._before, self._now = self._now, {}


class JobData:
    def __init__(
        self, name: str, totals: Sequence[Window], streams: Sequence[Stream], tree: Tree, memory: Memory
    ) -> None:
        self._name, self._totals, self._tree, self._memory = name, totals, tree, memory
        self._streams = group_by(streams, lambda stream: stream.process)
        self._names = FullNames(totals)
        self.ranks = ranks_of(totals)
        self.plan: Plan = plan_of(totals, streams, _start_unix_ns(trainers_among(totals), streams))

    def leave_for_later(self, most_rows: int) -> None:
        """Keeps the ranges that are needed or made already, and the earliest others that this much work allows."""
        kept, more = [], most_rows // self.plan.rows
        for first, stop in sorted(self.plan.ranges, key=lambda one: one[::-1]):
            pieces = ((rank, self._pieces(rank, first, stop)) for rank in self.ranks)
            if self.plan.is_needed(first, stop) or all(
                not own or self._key(rank, own) in self._memory for rank, own in pieces
            ):
                kept.append((first, stop))
            elif more:
                kept.append((first, stop))
                more -= 1
        self.plan = self.plan._replace(ranges=sorted(kept))

    def parts(self, rank: Rank) -> Iterator[Part | None]:
        """One for each of the plan's ranges."""
        ranges = self.plan.ranges
        most_rows = min(max(ROWS_IN_A_TABLE // (len(ranges) * len(self.ranks)), FEWEST_ROWS), MOST_ROWS)
        sums = {id(stream): Totals(stream) for stream in self._streams_of(rank)}

        def make(pieces: list[_Piece]) -> Part:
            return self._part(rank, [sums[id(one)].of(begin, end) for one, begin, end in pieces], most_rows)

        for first, stop in ranges:
            pieces = self._pieces(rank, first, stop)
            yield self._memory.get(self._key(rank, pieces), partial(make, pieces)) if pieces else None

    def head(self, report: Report, history: Sequence[Window]) -> dict[str, Any]:
        owners = {(one.host, one.process.pid): rank.id for rank in self.ranks for one in rank.totals}
        findings = [
            msgspec.structs.asdict(row) | {"rankId": owners.get((row.host or "", row.pid or 0)) or None}
            for row in report.findings
        ]
        histories = group_by(history, process_key)
        is_few = len(self.ranks) <= _MOST_RANKS_WITH_SINGLE_STEPS
        return {
            "facts": overview.facts(report, detailed=True),
            "edges": self.plan.edges,
            "isMerged": any(one.sizes for own in self._streams.values() for one in own),
            "ranges": self.plan.ranges,
            "ranks": [
                {
                    "id": rank.id,
                    "rank": rank_of(rank.trainer),
                    "label": rank.label,
                    "host": rank.trainer.host,
                    "pids": [window.process.pid for window in rank.totals],
                    "single_steps": _single_steps(histories[process_key(rank.trainer)]) if is_few else None,
                }
                for rank in self.ranks
            ],
            "verdict": report.verdict,
            "findings": findings,
            "limit": limit_data(report),
            "tiles": overview.tiles(report),
            "gaps": overview.source_notes(report, detailed=True),
            "marks": [mark._asdict() for mark in self._marks(findings)],
        }

    def _key(self, rank: Rank, pieces: list[_Piece]) -> Hashable:
        return "part", self._name, rank.id, self.plan.edges[0], _contents(pieces)

    def _streams_of(self, rank: Rank) -> Iterator[Stream]:
        return (stream for window in rank.totals for stream in self._streams[process_key(window)])

    def _pieces(self, rank: Rank, first: int, stop: int) -> list[_Piece]:
        since, until = self.plan.edges[first] * MS, self.plan.edges[stop] * MS
        streams = self._streams_of(rank)
        pieces = ((one, bisect_right(one.ends, since), bisect_right(one.ends, until)) for one in streams)
        return [(stream, begin, end) for stream, begin, end in pieces if begin < end]

    def _part(self, rank: Rank, totals: list[Window], most_rows: int) -> Part:
        if len(set(map(process_key, totals))) < len(totals):
            totals = merge(totals)
        if rank.trainer.process.role == ROLE_TRAINER and all(
            one.process.role != ROLE_TRAINER for one in totals
        ):
            # Without a trainer, the report would take these processes for the job's main ones.
            totals.append(Window(host=rank.trainer.host, process=rank.trainer.process))
        return part_of(totals, self.plan.edges[0] * MS, self._tree, self._names, most_rows)

    def _marks(self, findings: list[dict[str, Any]]) -> Iterator["_Mark"]:
        for place, row in enumerate(findings):
            if (since := row["since_unix_ms"]) is not None:
                until = row["until_unix_ms"] or self.plan.edges[-1]
                yield _Mark("finding", since, until, row["kind"].replace("_", " "), place, row["rankId"])
        for start, end in union(span for rank in self.ranks for span in self._traced(rank)):
            yield _Mark("traced", start / MS, end / MS, "traced")
        for (_, start), (end, _) in pairwise(union(span for one in self._totals for span in spans_of(one))):
            if end - start >= _SHORTEST_GAP_NS:
                yield _Mark("gap", start / MS, end / MS, "not profiled")

    def _traced(self, rank: Rank) -> Iterator[tuple[int, int]]:
        for first in range(len(self.plan.edges) - 1):
            for stream, begin, end in self._pieces(rank, first, first + 1):
                key = "captures", self._name, _contents([(stream, begin, end)])
                for capture in self._memory.get(key, lambda: stream.captures(begin, end)):  # noqa: B023
                    yield capture.start_unix_ns, capture.start_unix_ns + capture.duration_ns


class _Mark(NamedTuple):
    kind: str
    start: float
    end: float
    label: str
    finding: int | None = None
    rankId: str | None = None


def _contents(pieces: list[_Piece]) -> Hashable:
    """The same once its windows have been merged, and another if one has come late."""
    return tuple((one.process, one.ends[end - 1], one.size(begin, end)) for one, begin, end in pieces)


def _start_unix_ns(trainers: Sequence[Window], streams: Sequence[Stream]) -> int:
    """Late enough to leave out, as --since, the windows before those that were read."""
    first_end = min(stream.ends[0] for stream in streams)
    starts = [window.start_unix_ns for window in trainers if window.start_unix_ns < first_end - SECOND // 2]
    return max(starts, default=min(window.start_unix_ns for window in trainers))


def _single_steps(history: Sequence[Window]) -> list[tuple[float, float]] | None:
    """Each one's end and length, in a run so short that its history has them all."""
    counter = best_counter(history)
    counts = [count for window in history if counter and (count := count_by(counter, window))]
    runs = [count.runs() for count in counts]
    if not (all(runs) and 1 < sum(map(len, runs)) <= _MOST_SINGLE_STEPS):
        return None
    return [(run.end_unix_ns // MS, ms(run.duration_ns // run.steps)) for own in runs for run in own]
