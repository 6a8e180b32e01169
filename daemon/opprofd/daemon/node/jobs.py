"""This node's part of each job that it profiles or has in its history, for ListJobs."""

from collections.abc import Callable, Sequence

from opprofd.analysis.steps.attachment_summary import AttachmentSummary, by_key, joined
from opprofd.analysis.window import present
from opprofd.daemon.access.caller import Caller
from opprofd.protos.v1 import verdict_pb2
from opprofd.protos.v1.common_pb2 import ROLE_TRAINER, Process
from opprofd.protos.v1.service_pb2 import Attachment, Job, StreamWindowsResponse

_LEAST_TELLING_FIRST = (
    verdict_pb2.OUTCOME_CANNOT_TELL,
    verdict_pb2.OUTCOME_NO_BOTTLENECK,
    verdict_pb2.OUTCOME_FINDING,
    verdict_pb2.OUTCOME_HUNG,
)


class Jobs:
    """Any thread may list them. Each attachment's intervals come from one thread."""

    def __init__(self, host: str, remembered: Callable[[], list[Job]]) -> None:
        self._host = host
        self._remembered = remembered
        self._summaries: dict[str, AttachmentSummary] = {}
        self._latest: dict[str, Job] = {}

    def observe(self, message: StreamWindowsResponse) -> Job | None:
        """Returns what the history is to remember of the attachment, once it has had a window."""
        name = message.attachment_id
        if message.windows:
            self._summaries.setdefault(name, AttachmentSummary(self._host, name)).add(message.windows)
        if name not in self._summaries:
            return None
        job = self._summaries[name].job()
        job.verdict.CopyFrom(message.verdict)
        self._latest[name] = job
        if message.end_reason:
            del self._summaries[name], self._latest[name]
        return job

    def _attachments(self, running: Sequence[Attachment], caller: Caller) -> list[Job]:
        """A `Job` for each attachment, running or remembered."""
        summaries = joined([*self._remembered(), *self._latest.copy().values()])
        known = {one.attachment_ids[0]: one for one in summaries if caller.sees_recorded(_owner(one))}
        for attachment in running:
            job = known.setdefault(
                attachment.id, Job(attachment_ids=[attachment.id], start_unix_ns=attachment.start_unix_ns)
            )
            job.host = attachment.host
            job.job.CopyFrom(attachment.job)
            job.running_attachment_ids.append(attachment.id)
            if trainers := [process for process in attachment.processes if process.role == ROLE_TRAINER]:
                job.name = trainers[0].name
                job.ranks[:] = sorted({process.rank for process in trainers if process.HasField("rank")})
                if world_size := max(process.world_size for process in trainers):
                    job.world_size = world_size
        return list(known.values())

    def listed(self, running: Sequence[Attachment], name: str, caller: Caller) -> list[Job]:
        """`running` are those attachments that the caller may see."""
        groups = by_key(self._attachments(running, caller))
        return [_job(parts) for key, parts in groups.items() if not name or key.is_named(name)]


def _owner(summary: Job) -> Process:
    return Process(owner_uid=present(summary, "owner_uid"), labels={"user": summary.job.user})


def _job(attachments: list[Job]) -> Job:
    """Its state is that of its last attachments, not of an earlier step or of a run before it was requeued."""
    last = max(attachments, key=lambda one: one.end_unix_ns)
    running = [one for one in attachments if one.running_attachment_ids]
    current = running or [one for one in attachments if one.end_unix_ns >= last.start_unix_ns]
    stepping = [one for one in current if one.HasField("step_ms")] or (
        [] if running else [one for one in attachments if one.HasField("step_ms")][-1:]
    )
    slowest = max(stepping, key=lambda one: one.step_ms, default=None)
    verdicts = [one.verdict for one in current if one.verdict.outcome in _LEAST_TELLING_FIRST]
    return Job(
        job=last.job,
        host=last.host,
        name=max(current, key=lambda one: (bool(one.ranks), one.HasField("step_ms"))).name,
        attachment_ids=[one.attachment_ids[0] for one in attachments],
        running_attachment_ids=[one.attachment_ids[0] for one in running],
        ranks=sorted({rank for one in running or attachments for rank in one.ranks}),
        world_size=max(one.world_size for one in running or attachments) or None,
        start_unix_ns=min(one.start_unix_ns for one in attachments),
        end_unix_ns=last.end_unix_ns,
        step_ms=slowest.step_ms if slowest else None,
        step_unit=slowest.step_unit if slowest else "",
        verdict=max(verdicts, key=lambda one: _LEAST_TELLING_FIRST.index(one.outcome), default=None),
    )
