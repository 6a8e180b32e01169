"""Which job a window belongs to."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from opprofd.analysis.window import end_unix_ns
from opprofd.common.grouping import group_by
from opprofd.protos.v1.common_pb2 import JobId
from opprofd.protos.v1.inspect_pb2 import ProcessDump
from opprofd.protos.v1.window_pb2 import Window

NO_OWNER = 2**32 - 1
"""The owner of what only operators may see. It is (uid_t) -1, which no user has."""
_SLURM_ID = re.compile(r"(\d+)(?:\+\d+)?", re.ASCII)


class JobKey(NamedTuple):
    id: str
    user: str

    @classmethod
    def of(cls, job: JobId) -> "JobKey":
        return cls(job.id, job.user)

    @property
    def full_name(self) -> str:
        """It means this job alone, also where another user has the same id."""
        return f"{self.user}/{self.id}"

    def is_named(self, name: str) -> bool:
        """By its id, by USER/ID, or on Kubernetes by its name without the namespace.

        Slurm's 4711 also names the tasks of that array, and 4711+1 the heterogeneous job 4711.
        """
        if slurm := _SLURM_ID.fullmatch(name):
            name = slurm[1]
            if self.id.startswith(f"{name}_"):
                return True
        return name in (self.id, self.full_name, self.id.rpartition("/")[2])


UNNAMED = JobKey("", "")
"""Trace files, and whatever release a14cc4c saw outside Slurm. They count as one job."""


def jobs_called(name: str, jobs: Iterable[JobKey]) -> list[JobKey]:
    """A whole id comes before a part of one."""
    named = [job for job in jobs if job.is_named(name)]
    return [job for job in named if name in (job.id, job.full_name)] or named


def job_names(jobs: Collection[JobKey]) -> dict[JobKey, str]:
    """The shortest that tell them apart."""
    uses = Counter(job.id for job in jobs)
    return {job: job.full_name if uses[job.id] > 1 else job.id or "(unnamed)" for job in jobs}


def job_of(window: Window | ProcessDump) -> JobKey:
    process = window.process
    if process.job.id:
        return JobKey.of(process.job)
    if slurm_job := process.labels.get("slurm_job"):
        return JobKey(slurm_job, process.labels.get("user", ""))
    return UNNAMED


def by_job(windows: Iterable[Window]) -> dict[JobKey, list[Window]]:
    """An attachment may learn its job late, as when a launcher has yet to start its ranks. Its last word counts."""
    windows = list(windows)
    named = sorted((window for window in windows if window.process.job.id), key=end_unix_ns)
    latest = {(window.host, window.attachment_id): window for window in named}
    return group_by(windows, lambda window: job_of(latest.get((window.host, window.attachment_id), window)))


class JobFilter:
    """Picks one job's intervals out of a stream. An empty name picks all."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._attachment_ids: set[str] = set()

    def admits(self, attachment_id: str, windows: Iterable[Window]) -> bool:
        """An attachment's last message may have no windows, so those that have matched are remembered."""
        if self._name and any(job_of(window).is_named(self._name) for window in windows):
            self._attachment_ids.add(attachment_id)
        return not self._name or attachment_id in self._attachment_ids
