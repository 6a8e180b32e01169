"""What `opprofd jobs` says of each job."""

from msgspec import Struct

from opprofd.analysis.findings.no_finding import cannot_tell
from opprofd.analysis.findings.several_jobs import as_seen_on, severity
from opprofd.analysis.report.document import iso_time
from opprofd.analysis.report.verdict import FindingRow, VerdictLine, finding_rows, verdict_line
from opprofd.client.fleet import Fleet
from opprofd.client.jobs import FleetJob
from opprofd.client.verdicts import JobVerdict, judge_jobs
from opprofd.common.errors import OpprofdError
from opprofd.protos.v1.verdict_pb2 import OUTCOME_FINDING, OUTCOME_HUNG, Verdict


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
    return [_status(job, judged.jobs.get(job.key)) for job in listing], listing.failed | judged.errors


def _status(job: FleetJob, judged: JobVerdict | None) -> JobStatus:
    if judged:
        verdict, step_ms, step_unit = judged.verdict, judged.step_ms, judged.step_unit or None
    else:
        verdict = cannot_tell("its nodes gave no figures") if job.running else ended_verdict(job)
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


def ended_verdict(job: FleetJob) -> Verdict:
    """A fault on one node is the job's. That all was well, only a node that had all of the job can say."""
    worst = max(job.parts.values(), key=lambda part: severity(part.verdict))
    if len(job.hosts) == 1 and len(job.ranks) >= (job.world_size or 0):
        return worst.verdict
    is_fault = worst.verdict.outcome in (OUTCOME_FINDING, OUTCOME_HUNG)
    return as_seen_on(worst.host, worst.verdict) if is_fault else Verdict()
