"""An attachment in a few figures, as the list of jobs shows it: its job, ranks, span and latest step time."""

from collections import deque
from collections.abc import Iterable

from opprofd.analysis.steps.counts import step_count
from opprofd.analysis.steps.summary import step_summary
from opprofd.analysis.window import ProcessKey, end_unix_ns, process_key
from opprofd.analysis.window.jobs import NO_OWNER, JobKey, job_of
from opprofd.analysis.window.merge import merge
from opprofd.common.grouping import group_by
from opprofd.protos.v1.common_pb2 import ROLE_TRAINER, JobId
from opprofd.protos.v1.python_pb2 import PythonSamples
from opprofd.protos.v1.service_pb2 import Job
from opprofd.protos.v1.window_pb2 import Window

RECENT_WINDOWS = 4
"""Of each trainer's windows in which steps ended, for the step time."""


class AttachmentSummary:
    """Takes an attachment's windows in the order in which they ended."""

    def __init__(self, host: str, attachment_id: str) -> None:
        self._job = Job(job=JobId(id=attachment_id), host=host, attachment_ids=[attachment_id])
        self._recent: dict[ProcessKey, deque[Window]] = {}
        self._trainers_users: set[str] = set()

    def add(self, windows: Iterable[Window]) -> None:
        job, ended = self._job, []
        for window in windows:
            process = window.process
            self._identify(window)
            job.start_unix_ns = min(job.start_unix_ns or window.start_unix_ns, window.start_unix_ns)
            job.end_unix_ns = max(job.end_unix_ns, end_unix_ns(window))
            if process.role != ROLE_TRAINER:
                job.name = job.name or process.name
                continue
            job.name = process.name
            if process.HasField("rank") and process.rank not in job.ranks:
                job.ranks.append(process.rank)
            if process.world_size:
                job.world_size = process.world_size
            if step_count(window):
                recent = self._recent.setdefault(process_key(window), deque(maxlen=RECENT_WINDOWS))
                recent.append(_steps_only(window))
            ended += [process_key(window)] * window.last
        if steps := step_summary(merge(window for recent in self._recent.values() for window in recent)):
            job.step_ms, job.step_unit = steps.mean_ms, steps.unit
        for process_ended in ended:
            self._recent.pop(process_ended, None)

    def _identify(self, window: Window) -> None:
        job, process = self._job, window.process
        if process.job.id:
            job.job.CopyFrom(process.job)
        elif process.role == ROLE_TRAINER or not self._trainers_users:
            # Release a14cc4c names only Slurm's jobs, and each process's own user. A launcher may be root's.
            job.job.id, job.job.user = job_of(window).id or job.job.id, process.labels.get("user", "")
            self._trainers_users |= {job.job.user} if process.role == ROLE_TRAINER else set()
        if process.HasField("owner_uid") or len(self._trainers_users) > 1:
            job.owner_uid = process.owner_uid if process.HasField("owner_uid") else NO_OWNER

    def job(self) -> Job:
        """With this one attachment, and no verdict."""
        job = Job()
        job.CopyFrom(self._job)
        job.ranks.sort()
        return job


def joined(summaries: Iterable[Job]) -> list[Job]:
    """One for each attachment, where several files, or a daemon before and after a restart, tell of it.

    Of two that end together, the later in `summaries` counts.
    """
    jobs = []
    for parts in group_by(summaries, lambda one: (one.host, one.attachment_ids[0])).values():
        job = Job()
        for part in sorted(parts, key=lambda one: one.end_unix_ns):
            if part.HasField("verdict"):
                job.ClearField("verdict")
            job.MergeFrom(part)
        job.start_unix_ns = min(filter(None, (part.start_unix_ns for part in parts)), default=0)
        job.ranks[:] = sorted(set(job.ranks))
        del job.attachment_ids[1:]
        jobs.append(job)
    return jobs


def by_key(summaries: Iterable[Job]) -> dict[JobKey, list[Job]]:
    return group_by(summaries, lambda one: JobKey.of(one.job))


def _steps_only(window: Window) -> Window:
    """What the step time is read from, which is quick to merge."""
    slim = Window(
        host=window.host,
        attachment_id=window.attachment_id,
        process=window.process,
        start_unix_ns=window.start_unix_ns,
        duration_ns=window.duration_ns,
        spans=window.spans,
        steps=window.steps,
        gpus=window.gpus,
        python=PythonSamples(phases=window.python.phases),
    )
    for loop in slim.steps.loops:
        loop.stack = 0
    return slim
