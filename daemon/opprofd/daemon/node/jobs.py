"""This node's part of each job, for ListJobs."""

import threading
from collections import deque

from opprofd.analysis.steps.summary import step_summary
from opprofd.analysis.window import ProcessKey, process_key
from opprofd.analysis.window.jobs import JobKey
from opprofd.analysis.window.merge import merge
from opprofd.common.grouping import group_by
from opprofd.protos.v1.common_pb2 import ROLE_TRAINER, JobId
from opprofd.protos.v1.service_pb2 import Attachment, Job, StreamWindowsResponse
from opprofd.protos.v1.verdict_pb2 import Verdict
from opprofd.protos.v1.window_pb2 import Window

_RECENT_WINDOWS = 4


class _Latest:
    """What an attachment has published of late."""

    def __init__(self) -> None:
        self.verdict = Verdict()
        self.end_unix_ns = 0
        self.windows: dict[ProcessKey, deque[Window]] = {}


class Jobs:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest: dict[str, _Latest] = {}

    def observe(self, message: StreamWindowsResponse) -> None:
        with self._lock:
            latest = self._latest.setdefault(message.attachment_id, _Latest())
            latest.verdict, latest.end_unix_ns = message.verdict, message.end_unix_ns
            for window in message.windows:
                if window.last:
                    latest.windows.pop(process_key(window), None)
                elif window.process.role == ROLE_TRAINER:
                    latest.windows.setdefault(process_key(window), deque(maxlen=_RECENT_WINDOWS)).append(
                        window
                    )
            if message.end_reason:
                del self._latest[message.attachment_id]

    def listed(self, running: list[Attachment], name: str) -> list[Job]:
        groups = group_by(running, lambda attachment: JobKey.of(attachment.job))
        with self._lock:
            return [self._job(key, group) for key, group in groups.items() if not name or key.is_named(name)]

    def _job(self, key: JobKey, attachments: list[Attachment]) -> Job:
        ids = [attachment.id for attachment in attachments]
        latest = [self._latest[name] for name in ids if name in self._latest]
        trainers = [p for attachment in attachments for p in attachment.processes if p.role == ROLE_TRAINER]
        steps = step_summary(merge(w for part in latest for recent in part.windows.values() for w in recent))
        return Job(
            job=JobId(id=key.id, user=key.user),
            host=attachments[0].host,
            name=trainers[0].name if trainers else "",
            attachment_ids=ids,
            running_attachment_ids=ids,
            ranks=sorted({process.rank for process in trainers if process.HasField("rank")}),
            world_size=max((process.world_size for process in trainers), default=0) or None,
            start_unix_ns=min(attachment.start_unix_ns for attachment in attachments),
            end_unix_ns=max((part.end_unix_ns for part in latest), default=0),
            step_ms=steps.mean_ms if steps else None,
            step_unit=steps.unit if steps else "",
            verdict=max((part.verdict for part in latest), key=lambda v: v.outcome, default=None),
        )
