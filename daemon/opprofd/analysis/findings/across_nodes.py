"""A client's half of a job's verdict. Reading a thousand ranks takes a minute, so a few are chosen by their digests.

The choice judges nothing: it keeps the ranks that any finding could blame, and typical ones to compare them with.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from opprofd.analysis.findings import thresholds
from opprofd.analysis.findings.no_finding import cannot_tell
from opprofd.analysis.findings.verdict import diagnose
from opprofd.common.grouping import group_by
from opprofd.protos.v1.common_pb2 import ROLE_TRAINER
from opprofd.protos.v1.digest_pb2 import RankDigest
from opprofd.protos.v1.verdict_pb2 import (
    OUTCOME_FINDING,
    OUTCOME_NO_BOTTLENECK,
    Finding,
    Verdict,
)
from opprofd.protos.v1.window_pb2 import Window

_ALL_READ = 4
_ODD_PLACES = 3


@dataclass(frozen=True, eq=False)
class Trainer:
    host: str
    digest: RankDigest

    @property
    def rank(self) -> int | None:
        return self.digest.process.rank if self.digest.process.HasField("rank") else None

    @property
    def is_stalled(self) -> bool:
        return self.digest.HasField("stalled_at")

    def is_blamed_by(self, finding: Finding) -> bool:
        return (finding.host, finding.pid) == (self.host, self.digest.process.pid)


def running(trainers: Sequence[Trainer]) -> list[Trainer]:
    """A node whose ranks have yet to start has only a launcher to show."""
    live = [one for one in trainers if not one.digest.ended]
    return [one for one in live if one.digest.process.role == ROLE_TRAINER] or live


def choose(trainers: Sequence[Trainer]) -> list[Trainer]:
    """Those whose windows the findings need."""
    live = running(trainers)
    chosen = live if len(live) <= _ALL_READ else _odd_and_typical(live)
    stalled = [one for one in live if one.is_stalled]
    if len(stalled) == len(live):
        ranks = {one.rank for one in live} | {None}
        ended = [one for one in trainers if one.digest.ended and one.rank not in ranks]
        return list(dict.fromkeys([*chosen, *_of_each_place(stalled), *ended[-1:] * bool(live)]))
    # A few that stand still must not pass for a hung job, and trainers without ranks hang alone.
    others = {one.is_stalled: one for one in live if not one.is_stalled or one.rank is None}
    return chosen + [one for kind, one in others.items() if all(own.is_stalled != kind for own in chosen)]


def judge(trainers: Sequence[Trainer], windows: Sequence[Window], lasting: Iterable[Finding]) -> Verdict:
    """`windows` are the recent ones of the chosen trainers and their workers, in the order in which they ended."""
    live = running(trainers)
    if not (live and windows):
        return cannot_tell("none of its processes has been sampled of late")
    read = {(window.host, window.process.pid) for window in windows}
    unread = [one for one in live if (one.host, one.digest.process.pid) not in read]
    verdict = diagnose(windows, {one.rank for one in unread if one.rank is not None})
    for finding in verdict.findings if unread else ():
        count = len(live) - len(unread)
        finding.evidence.append(f"of {len(live)} trainers, the {count} most telling ones were read closely")
    _add_lasting(verdict, lasting, live)
    return verdict


def _odd_and_typical(live: list[Trainer]) -> list[Trainer]:
    are_apart = len({one.host for one in live}) > 1

    def own(one: Trainer) -> float:
        return one.digest.own_share + are_apart * one.digest.core_share

    ordered = sorted([one for one in live if one.digest.HasField("own_share")] or live, key=own)
    late = ordered.pop()
    odd = [
        *_far_ahead(live, lambda one: one.digest.compute_share),
        *_far_ahead(live, lambda one: one.digest.sm_share),
        *_far_ahead(live, lambda one: one.digest.finding_share),
        *_far_ahead([*ordered, late], lambda one: -one.digest.waiting_share),
    ]
    odd = [one for one in dict.fromkeys(odd) if one is not late]
    # The late rank is compared with the median of the rest, so the typical ones must be most of those.
    count = max(len(odd) + 1, 2)
    rest = [one for one in ordered if one not in odd]
    first = max(len(rest) - count, 0) // 2
    return [late, *odd, *rest[first : first + count]]


def _far_ahead(trainers: list[Trainer], share: Callable[[Trainer], float]) -> list[Trainer]:
    ordered = sorted(trainers, key=share)
    lead = share(ordered[-1]) - share(ordered[(len(ordered) - 1) // 2])
    return ordered[-1:] * (lead >= thresholds.LOST_TIME / 2)


def _of_each_place(stalled: list[Trainer]) -> list[Trainer]:
    """The fewest are blamed, so the other places keep more of theirs."""
    places = sorted(
        group_by(stalled, lambda one: one.digest.stalled_at).values(),
        key=lambda place: (place[0].digest.awaits_ranks, len(place)),
    )
    kept = places[:_ODD_PLACES] + places[_ODD_PLACES:][-1:]
    return [one for index, place in enumerate(kept) for one in place[: 3 if index else 2]]


def _add_lasting(verdict: Verdict, lasting: Iterable[Finding], live: list[Trainer]) -> None:
    """Every node tells of a slowdown, and the rank that waits least is its cause."""

    def waits(finding: Finding) -> float:
        return min((one.digest.waiting_share for one in live if one.is_blamed_by(finding)), default=0)

    known = {finding.kind for finding in verdict.findings}
    kinds = group_by((finding for finding in lasting if finding.kind not in known), lambda one: one.kind)
    verdict.findings.extend(min(findings, key=waits) for findings in kinds.values())
    if kinds and verdict.outcome == OUTCOME_NO_BOTTLENECK:
        verdict.outcome, verdict.headline = OUTCOME_FINDING, verdict.findings[0].message
