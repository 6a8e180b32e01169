"""From the jobs' verdicts to the current value of each series."""

from collections.abc import Iterator

from opprofd.analysis.window.jobs import JobKey
from opprofd.client.verdicts import JobVerdict
from opprofd.common.metrics import OUTCOMES, Labels, MetricSample, labels_of, largest_of_each_kind

HELP = {
    "job_verdict": "1 for the job's current outcome, else 0. The current one names the first finding's `kind` "
    "and the culprit's `rank`, `host` and `pod`.",
    "job_finding_share_ratio": "The share of the job's time at stake in the largest finding of a `kind`.",
    "job_limit_ratio": "The share of the time for which `limit` sets the job's pace.",
    "job_step_duration_seconds": "The median of its ranks' recent step times, in the `unit` named.",
    "job_ranks_seen": "Trainers that have been sampled of late.",
    "job_world_size": "The ranks that it says it has.",
    "job_nodes": "Its nodes whose daemon answers.",
    "job_nodes_down": "Nodes that it was seen on, and whose daemon does not answer.",
    "daemon_up": "1 if the daemon at `address` gave its part of the verdicts.",
    "verdicts_rounds_total": "How often all jobs have been judged.",
    "certificate_expiry_timestamp_seconds": "When --serve-cert ends. Its `certificate` is `verdicts`.",
}


def job_samples(key: JobKey, job: JobVerdict, nodes_down: int) -> Iterator[MetricSample]:
    labels = labels_of(training_job=key.id, user=key.user)
    return (sample.within(labels) for sample in _samples(job, nodes_down))


def _samples(job: JobVerdict, nodes_down: int) -> Iterator[MetricSample]:
    verdict = job.verdict
    for outcome, name in OUTCOMES.items():
        is_current = outcome == verdict.outcome
        yield MetricSample("job_verdict", labels_of(outcome=name) + _blame(job) * is_current, is_current)
    for finding in largest_of_each_kind(verdict):
        if finding.HasField("share"):
            yield MetricSample("job_finding_share_ratio", labels_of(kind=finding.kind), finding.share)
    if verdict.HasField("limit"):
        yield MetricSample("job_limit_ratio", labels_of(limit=verdict.limit.by), verdict.limit.share)
    if job.step_ms is not None:
        yield MetricSample("job_step_duration_seconds", labels_of(unit=job.step_unit), job.step_ms / 1000)
    if job.world_size is not None:
        yield MetricSample("job_world_size", (), job.world_size)
    yield MetricSample("job_ranks_seen", (), job.ranks_seen)
    yield MetricSample("job_nodes", (), len(job.hosts))
    yield MetricSample("job_nodes_down", (), nodes_down)


def _blame(job: JobVerdict) -> Labels:
    labels = labels_of(kind=next((first.kind for first in job.verdict.findings), None))
    if not (one := job.culprit):
        return labels
    return labels + labels_of(rank=one.rank, host=one.host, pod=one.digest.process.labels.get("pod"))
