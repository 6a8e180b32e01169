"""The latest verdicts. What could not be seen, or was seen too long ago, is never shown as healthy."""

import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from opprofd.analysis.findings.no_finding import cannot_tell
from opprofd.analysis.window.jobs import JobKey
from opprofd.cli.job_metrics.series import job_samples
from opprofd.client.verdicts import JobVerdict, Judged
from opprofd.common.metrics import MetricSample, labels_of
from opprofd.common.units import SECOND
from opprofd.protos.v1.verdict_pb2 import OUTCOME_NO_BOTTLENECK

STALE_NS = 120 * SECOND
FORGOTTEN_NS = 3600 * SECOND
"""After this long without an answer, a node no longer counts as one of a job's."""


class _Job(NamedTuple):
    judged: JobVerdict
    seen_ns: dict[str, int]
    """By address: when that daemon last had a part of it."""


class _Round(NamedTuple):
    end_ns: int
    jobs: dict[JobKey, _Job]
    up: dict[str, bool]


class Board:
    """One thread updates it, and any may read it."""

    def __init__(self, clock_ns: Callable[[], int] = time.monotonic_ns) -> None:
        self._clock_ns = clock_ns
        self._latest = _Round(clock_ns(), {}, {})
        self._rounds = 0

    def update(self, addresses: Collection[str], judged: Judged) -> None:
        now_ns, earlier, jobs = self._clock_ns(), self._latest.jobs, {}
        for key in {**earlier, **judged.jobs}:
            job = judged.jobs.get(key) or _unseen()
            down = {
                address: seen_ns
                for address, seen_ns in (earlier[key].seen_ns if key in earlier else {}).items()
                if address in judged.errors and now_ns - seen_ns < FORGOTTEN_NS
            }
            if down and job.verdict.outcome == OUTCOME_NO_BOTTLENECK:
                job = replace(job, verdict=cannot_tell("one of its nodes does not answer"))
            if down or key in judged.jobs:
                jobs[key] = _Job(job, down | dict.fromkeys(job.addresses, now_ns))
        self._latest = _Round(now_ns, jobs, {address: address not in judged.errors for address in addresses})
        self._rounds += 1

    def samples(self) -> Iterator[MetricSample]:
        yield MetricSample("verdicts_rounds_total", (), self._rounds)
        end_ns, jobs, up = self._latest
        is_fresh = self._clock_ns() - end_ns < STALE_NS
        for address, answered in up.items():
            yield MetricSample("daemon_up", labels_of(address=address), answered and is_fresh)
        for key, (job, seen_ns) in jobs.items():
            job = job if is_fresh else _unseen()
            yield from job_samples(key, job, len(seen_ns) - len(job.addresses))


def _unseen() -> JobVerdict:
    return JobVerdict(cannot_tell("none of its nodes answers"))
