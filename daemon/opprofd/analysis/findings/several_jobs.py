"""One verdict that holds those of several jobs."""

from collections.abc import Mapping

from opprofd.analysis.window.jobs import JobKey, job_names
from opprofd.protos.v1.verdict_pb2 import (
    OUTCOME_CANNOT_TELL,
    OUTCOME_FINDING,
    OUTCOME_HUNG,
    OUTCOME_NO_BOTTLENECK,
    Verdict,
)

_SEVERITY = {OUTCOME_HUNG: 3, OUTCOME_FINDING: 2, OUTCOME_CANNOT_TELL: 1, OUTCOME_NO_BOTTLENECK: 0}


def severity(verdict: Verdict) -> int:
    return _SEVERITY.get(verdict.outcome, -1)


def combined(verdicts: Mapping[JobKey, Verdict]) -> Verdict:
    """It has the worst outcome, and says whose that is. One job's verdict stays as it is."""
    if len(verdicts) == 1:
        return next(iter(verdicts.values()))
    whole, names = Verdict(), job_names(verdicts)
    for key in sorted(verdicts, key=lambda key: (-severity(verdicts[key]), key)):
        own = whole.jobs.add()
        own.CopyFrom(verdicts[key])
        own.job.id, own.job.user = key
        whole.findings.extend(own.findings)
        if not whole.outcome and own.outcome:
            whole.outcome, whole.headline = own.outcome, f"job {names[key]}: {own.headline}"
    return whole


def as_seen_on(host: str, verdict: Verdict) -> Verdict:
    """One node's verdict, where it must stand for that of the job."""
    told = Verdict()
    told.CopyFrom(verdict)
    told.headline = f"as {host} saw it, {verdict.headline}"
    return told


def verdict_of(job: JobKey, verdict: Verdict) -> Verdict:
    """That job's part of a verdict that `combined` gave."""
    if not verdict.jobs:
        return verdict
    return next((own for own in verdict.jobs if JobKey.of(own.job) == job), Verdict())
