"""Which job a window belongs to."""

from collections.abc import Iterable
from typing import NamedTuple

from opprofd.protos.v1.common_pb2 import JobId
from opprofd.protos.v1.window_pb2 import Window


class JobKey(NamedTuple):
    id: str
    user: str

    @classmethod
    def of(cls, job: JobId) -> "JobKey":
        return cls(job.id, job.user)

    def is_named(self, name: str) -> bool:
        """By its id, by USER/ID, or on Kubernetes by its name without the namespace."""
        return name in (self.id, f"{self.user}/{self.id}", self.id.rpartition("/")[2])


UNNAMED = JobKey("", "")
"""Trace files, and whatever release a14cc4c saw outside Slurm. They count as one job."""


def job_of(window: Window) -> JobKey:
    process = window.process
    if process.job.id:
        return JobKey.of(process.job)
    if slurm_job := process.labels.get("slurm_job"):
        return JobKey(slurm_job, process.labels.get("user", ""))
    return UNNAMED


def by_job(windows: Iterable[Window]) -> dict[JobKey, list[Window]]:
    """An attachment may learn its job late, as when a launcher has yet to start its ranks."""
    keyed = [(job_of(window), window) for window in windows]
    learned = {window.attachment_id: key for key, window in keyed if key.id != window.attachment_id}
    jobs: dict[JobKey, list[Window]] = {}
    for key, window in keyed:
        is_early = bool(key.id) and key.id == window.attachment_id
        jobs.setdefault(learned.get(key.id, key) if is_early else key, []).append(window)
    return jobs
