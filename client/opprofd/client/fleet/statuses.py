"""What `opprofd jobs` says of each job."""

from collections.abc import Iterator

from msgspec import Struct

from opprofd.analysis.findings.digests import RECENT_NS
from opprofd.analysis.findings.no_finding import cannot_tell
from opprofd.analysis.findings.several_jobs import as_seen_on, severity
from opprofd.analysis.report.document import iso_time
from opprofd.analysis.report.verdict import FindingRow, VerdictLine, finding_rows, verdict_line
from opprofd.client.fleet import Fleet
from opprofd.client.jobs import FleetJob
from opprofd.client.verdicts import JobVerdict, judge_jobs
from opprofd.common.errors import OpprofdError
from opprofd.common.units import SECOND
from opprofd.protos.v1.verdict_pb2 import OUTCOME_FINDING, OUTCOME_HUNG, Verdict

_FAULTS = (OUTCOME_FINDING, OUTCOME_HUNG)
_JOBS_READ, _RANKS_READ, _STEPS_READ = 5, 32, 5


class JobStatus(Struct):
    id: str
    user: str | None
    name: str | None
    nodes: list[str]
    """The names of its hosts."""
    ranks: list[int]
    """Those that are observed."""
    world_size: int | None
    step_ms: float | None
    step_unit: str | None
    running: bool
    """Whether it is being profiled."""
    start: str | None
    end: str | None
    """When it was last sampled, if it is not running."""
    verdict: VerdictLine | None
    findings: list[FindingRow]


def job_statuses(fleet: Fleet, name: str | None = None) -> tuple[list[JobStatus], dict[str, OpprofdError]]:
    """Of all jobs or of those with that name; and by address, why a daemon is left out."""
    listing = fleet.jobs(name or "")
    if name is not None and not any(job.key.is_named(name) for job in listing):
        fleet.job(name)  # which says what there is instead
    busy = {address for job in listing for address, part in job.parts.items() if part.running_attachment_ids}
    judged = judge_jobs([node.client for node in fleet.nodes if node.client.address in busy], name or "")
    ended = {job.key: _last_verdict(fleet, job) for job in _worth_reading(listing.jobs, name is not None)}
    statuses = [_status(job, judged.jobs.get(job.key), ended.get(job.key)) for job in listing]
    return statuses, listing.failed | judged.errors


def _worth_reading(jobs: list[FleetJob], is_asked_for: bool) -> Iterator[FleetJob]:
    """Of the ended jobs that no one node saw whole, the latest, as far as the list stays quick."""
    spread = [job for job in jobs if not job.running and len(job.hosts) > 1]
    whole = [job for job in spread if len(job.ranks) >= (job.world_size or 0)]
    ranks_left = _RANKS_READ
    for index, job in enumerate(sorted(whole, key=lambda job: -(job.end_unix_ns or 0))[:_JOBS_READ]):
        if len(job.ranks) <= ranks_left or (is_asked_for and not index):
            ranks_left -= len(job.ranks)
            yield job


def _last_verdict(fleet: Fleet, job: FleetJob) -> Verdict | None:
    """From history, over as long a time as the verdict of a running job."""
    from opprofd.client.history import read_history

    seconds = max(RECENT_NS // SECOND, round(_STEPS_READ * (job.step_ms or 0) / 1000))
    try:
        profile = read_history(fleet, job.key.full_name, since=f"-{seconds}s", addresses=job.parts)
        return profile.verdict if all(node.up for node in profile.nodes) else None
    except OpprofdError:  # its windows have just expired, or its nodes have gone down
        return None


def _status(job: FleetJob, judged: JobVerdict | None, last: Verdict | None) -> JobStatus:
    if judged:
        verdict, step_ms, step_unit = judged.verdict, judged.step_ms, judged.step_unit or None
    else:
        verdict = cannot_tell("its nodes gave no figures") if job.running else ended_verdict(job, last)
        step_ms, step_unit = job.step_ms, job.step_unit
    start_ns, end_ns = job.start_unix_ns, None if job.running else job.end_unix_ns
    return JobStatus(
        id=job.id,
        user=job.user or None,
        name=job.name or None,
        nodes=job.hosts,
        ranks=job.ranks,
        world_size=job.world_size,
        step_ms=step_ms,
        step_unit=step_unit,
        running=job.running,
        start=iso_time(start_ns) if start_ns else None,
        end=iso_time(end_ns) if end_ns else None,
        verdict=verdict_line(verdict),
        findings=finding_rows(verdict, job.id),
    )


def ended_verdict(job: FleetJob, last: Verdict | None = None) -> Verdict:
    """`last` is of all its ranks, as it ended.

    A fault on one node is the job's too. That all was well, only a node that had all of the job can say.
    """
    if last and last.outcome in _FAULTS:
        return last
    worst = max(job.parts.values(), key=lambda part: severity(part.verdict))
    if len(job.hosts) == 1 and len(job.ranks) >= (job.world_size or 0):
        return worst.verdict
    return as_seen_on(worst.host, worst.verdict) if worst.verdict.outcome in _FAULTS else last or Verdict()
