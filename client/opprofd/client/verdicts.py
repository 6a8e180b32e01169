"""Each running job's verdict across its nodes, from the ranks' digests and the recent windows of a few."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple, TypeVar

from opprofd.analysis.findings import thresholds
from opprofd.analysis.findings.across_nodes import Trainer, choose, judge, running
from opprofd.analysis.findings.no_finding import cannot_tell
from opprofd.analysis.window import in_end_order
from opprofd.analysis.window.jobs import JobKey
from opprofd.analysis.window.sequences import shift_clock
from opprofd.client.blocking import Client
from opprofd.client.fleet.members import PARALLEL_CALLS
from opprofd.common.errors import OpprofdError
from opprofd.common.grouping import group_by
from opprofd.common.units import SECOND
from opprofd.protos.v1.digest_pb2 import Digest
from opprofd.protos.v1.verdict_pb2 import OUTCOME_HUNG, OUTCOME_NO_BOTTLENECK, Verdict
from opprofd.protos.v1.window_pb2 import Window

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")

_TIMEOUT_S = 10
_JOBS_AT_ONCE = 16  # their windows are in memory together
# Any other finding is of all ranks, or it would have made its rank a straggler.
_OF_ONE_RANK = ("hang", "straggler", "gpu_throttled", "memory_growth", "out_of_memory", "cpu_contention")
_SKEW_NS = SECOND  # the findings allow for less, since no two processes' windows are cut together


@dataclass
class JobVerdict:
    verdict: Verdict
    hosts: list[str] = field(default_factory=list)
    addresses: list[str] = field(default_factory=list)
    """Of the daemons that profile it."""
    ranks_seen: int = 0
    """Trainers that have been sampled of late."""
    world_size: int | None = None
    step_ms: float | None = None
    step_unit: str = ""
    culprit: Trainer | None = None
    """The one that the first finding blames."""


class Judged(NamedTuple):
    jobs: dict[JobKey, JobVerdict]
    errors: dict[str, OpprofdError]
    """By address: why a daemon did not answer."""


class _Part(NamedTuple):
    """One attachment of a job."""

    client: Client
    host: str
    clock_offset_ns: int
    digest: Digest
    trainers: list[Trainer]


def judge_jobs(clients: Sequence[Client], job: str = "") -> Judged:
    """Of the jobs that these daemons are profiling, or only those that `job` names."""
    errors: dict[str, OpprofdError] = {}

    def attempt(client: Client, call: Callable[[], Iterable[_Result]]) -> list[_Result]:
        try:
            return list(call())
        except OpprofdError as error:
            errors[client.address] = error
            return []

    def parts_of(client: Client) -> list[_Part]:
        return attempt(client, lambda: _parts(client, job))

    def windows_of(part: _Part, pids: list[int]) -> list[Window]:
        return attempt(part.client, lambda: _windows(part, pids))

    verdicts = {}
    with ThreadPoolExecutor(PARALLEL_CALLS) as pool:
        # A daemon that was given under two names answers twice.
        parts = {(p.host, p.digest.attachment_id): p for own in pool.map(parts_of, clients) for p in own}
        jobs = list(group_by(parts.values(), lambda part: JobKey.of(part.digest.job)).items())
        for first in range(0, len(jobs), _JOBS_AT_ONCE):
            batch = jobs[first : first + _JOBS_AT_ONCE]
            fetches = [[pool.submit(windows_of, *wanted) for wanted in _wanted(own)] for _, own in batch]
            for (key, own), fetched in zip(batch, fetches, strict=True):
                windows = in_end_order(window for fetch in fetched for window in fetch.result())
                try:
                    verdicts[key] = _verdict(own, windows)
                except Exception:  # what one user's job sends must not cost the others their verdicts
                    log.exception("judging job %a failed", key.id)
                    verdicts[key] = JobVerdict(cannot_tell("of an internal error"))
    return Judged(verdicts, errors)


def _parts(client: Client, job: str) -> list[_Part]:
    sent_ns = time.time_ns()
    answer = client.digests(job, _TIMEOUT_S)
    # All that is sure is that its clock was read between the question and the answer.
    offset_ns = answer.unix_ns - min(max(answer.unix_ns, sent_ns), time.time_ns())
    return [
        _Part(client, answer.host, offset_ns, digest, [Trainer(answer.host, rank) for rank in digest.ranks])
        for digest in answer.digests
    ]


def _wanted(parts: list[_Part]) -> list[tuple[_Part, list[int]]]:
    chosen = set(choose([one for part in parts for one in part.trainers]))
    wanted = ((part, [one.digest.process.pid for one in part.trainers if one in chosen]) for part in parts)
    return [(part, pids) for part, pids in wanted if pids]


def _windows(part: _Part, pids: list[int]) -> list[Window]:
    windows = list(part.client.recent_windows(part.digest.attachment_id, pids, _TIMEOUT_S))
    for window in windows if abs(part.clock_offset_ns) > _SKEW_NS else ():
        shift_clock(window, -part.clock_offset_ns)
    return windows


def _verdict(parts: list[_Part], windows: list[Window]) -> JobVerdict:
    trainers = [one for part in parts for one in part.trainers]
    live = running(trainers)
    size = max((one.digest.process.world_size for one in trainers), default=0)
    read = {(window.host, window.process.pid) for window in windows}
    if all((one.host, one.digest.process.pid) in read for one in choose(trainers)):
        verdict = judge(trainers, windows, (f for part in parts for f in part.digest.lasting_findings))
    else:
        verdict = cannot_tell("a node did not give its ranks' windows")
    if verdict.outcome == OUTCOME_NO_BOTTLENECK and len(live) < size:
        verdict = cannot_tell(f"only {len(live)} of its {size} ranks are observed")
    step_ms, step_unit = (None, "") if verdict.outcome == OUTCOME_HUNG else _step_time(live)
    return JobVerdict(
        verdict,
        hosts=sorted({part.host for part in parts}),
        addresses=sorted({part.client.address for part in parts}),
        ranks_seen=len(live),
        world_size=size or None,
        step_ms=step_ms,
        step_unit=step_unit,
        culprit=_culprit(verdict, trainers, sees_all=len(live) >= size),
    )


def _step_time(live: Collection[Trainer]) -> tuple[float | None, str]:
    """The median of the trainers that count in the commonest unit."""
    units = Counter(one.digest.step_unit for one in live if one.digest.HasField("step_ms"))
    for unit, _ in units.most_common(1):
        return median(one.digest.step_ms for one in live if one.digest.step_unit == unit), unit
    return None, ""


def _culprit(verdict: Verdict, trainers: list[Trainer], sees_all: bool) -> Trainer | None:
    """A rank that only waits is none, though a finding that knows no better is told from its side."""
    for first in verdict.findings[:1]:
        one = next((one for one in trainers if one.is_blamed_by(first)), None)
        is_singled_out = first.kind in _OF_ONE_RANK or (sees_all and len(trainers) == 1)
        if one and first.kind == "slowdown":  # which is what a straggler that has just begun is called
            is_singled_out |= _is_waited_for(one, running(trainers))
        if one and is_singled_out and (sees_all or not one.digest.awaits_ranks):
            return one
    return None


def _is_waited_for(one: Trainer, live: list[Trainer]) -> bool:
    waits = [other.digest.waiting_share for other in live if other is not one]
    return bool(waits) and median(waits) - one.digest.waiting_share >= thresholds.LOST_TIME
