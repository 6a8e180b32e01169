"""What is known of each job while profiling goes on, and the reports that the displays draw from it."""

import math
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from opprofd.analysis.findings import diagnose
from opprofd.analysis.findings.kinds.hang import backdated
from opprofd.analysis.findings.several_jobs import as_seen_on, combined
from opprofd.analysis.report import Report, build_report
from opprofd.analysis.window import in_end_order
from opprofd.analysis.window.jobs import JobKey, by_job, job_of
from opprofd.cli.live.recent_breakdowns import RecentBreakdowns
from opprofd.client import Collector
from opprofd.common.grouping import group_by
from opprofd.protos.v1.service_pb2 import StreamWindowsResponse
from opprofd.protos.v1.verdict_pb2 import OUTCOME_CANNOT_TELL, OUTCOME_HUNG, Verdict
from opprofd.protos.v1.window_pb2 import Window

_LIVE_WINDOWS = 2000
_FEWEST_WINDOWS, _DRAWN_WINDOWS = 8, 12
_VERDICT_CORES, _LONGEST_GAP_S = 0.2, 10

_Key = tuple[str, str]
"""An attachment's host and id, as in a window."""


@dataclass
class _Attachment:
    job: JobKey
    host: str
    address: str = ""
    verdict: Verdict = field(default_factory=Verdict)
    ended: bool = False
    processes: int = 0
    messages: int = 0
    heard_s: float = 0


class Activity(NamedTuple):
    intervals: int
    """How many of a job's have come."""
    silence_s: float


class _Judged(NamedTuple):
    verdict: Verdict
    messages: dict[_Key, int]
    """How many had come of each attachment that it rests on."""
    due_s: float


class LiveState:
    def __init__(self) -> None:
        self.collector = Collector()
        self._breakdowns = RecentBreakdowns()
        self._attachments: dict[_Key, _Attachment] = {}
        self._judged: dict[JobKey, _Judged] = {}

    def add(self, message: StreamWindowsResponse, address: str = "", host: str = "") -> None:
        self.collector.add(message)
        key = host, message.attachment_id
        for window in message.windows[-1:]:
            key = window.host, window.attachment_id
            self._attachments.setdefault(key, _Attachment(job_of(window), window.host)).job = job_of(window)
        if attachment := self._attachments.get(key):
            attachment.address, attachment.ended = address, bool(message.end_reason)
            attachment.processes = max(attachment.processes, len(message.windows))
            attachment.messages, attachment.heard_s = attachment.messages + 1, time.monotonic()
            if message.HasField("verdict"):  # a stored interval has none
                attachment.verdict = message.verdict

    def jobs(self) -> dict[JobKey, bool]:
        """Whether each is still being profiled. Those that are come first."""
        groups = group_by(self._attachments.values(), lambda attachment: attachment.job)
        running = {job: not all(attachment.ended for attachment in own) for job, own in groups.items()}
        return {job: running[job] for job in sorted(running, key=lambda job: (not running[job], job))}

    def activity(self, job: JobKey) -> Activity:
        own = [attachment for attachment in self._attachments.values() if attachment.job == job]
        return Activity(sum(one.messages for one in own), time.monotonic() - max(one.heard_s for one in own))

    def report(self, stacks: bool, job: JobKey | None = None) -> Report:
        """Of all jobs, or of one. `stacks` asks for the tables of stacks and lines."""
        totals, recent = self.collector.totals.windows(), self.collector.history.latest(_DRAWN_WINDOWS)
        self._breakdowns.keep_only(totals)
        if job is not None:
            totals, recent = (by_job(windows).get(job, []) for windows in (totals, recent))
        # Under tracing, the stacks tell how much of the loop was traced.
        stacks = stacks or any(window.traced.calls for window in totals)
        verdict = self.verdict(self.jobs() if job is None else [job])
        report = build_report(totals, recent, verdict, stacks=stacks, breakdown=self._breakdowns.of)
        return self.collector.completed(report)

    def verdict(self, jobs: Collection[JobKey]) -> Verdict:
        """One attachment's verdict is the daemon's; only a client can judge several together."""
        down = {node.address for node in self.collector.nodes if not node.up}
        keys = group_by(self._attachments, lambda key: self._attachments[key].job)

        @cache
        def recent() -> dict[_Key, list[Window]]:
            processes = sum(attachment.processes for attachment in self._attachments.values())
            windows = self.collector.history.latest(max(_LIVE_WINDOWS // processes, _FEWEST_WINDOWS))
            return group_by(windows, lambda window: (window.host, window.attachment_id))

        verdicts = {}
        for job in filter(keys.__contains__, jobs):
            # What a node sent before it went down no longer shows how its ranks are doing.
            own = {key: self._attachments[key] for key in keys[job]}
            own = {key: part for key, part in own.items() if part.ended or part.address not in down} or own
            if len(keys[job]) == 1 and (verdict := next(iter(own.values())).verdict).outcome:
                verdicts[job] = verdict
                continue
            verdicts[job] = _with_known_hang(self._across_nodes(job, own, recent), own.values())
        return combined(verdicts)

    def _across_nodes(
        self,
        job: JobKey,
        parts: Mapping[_Key, _Attachment],
        recent: Callable[[], Mapping[_Key, list[Window]]],
    ) -> Verdict:
        """Judged anew when there is news, as often as takes a small part of a core; and at once without a node."""
        messages = {key: part.messages for key, part in parts.items()}
        judged = self._judged.get(job, _Judged(Verdict(), {}, -math.inf))
        is_due = judged.messages != messages and time.monotonic() >= judged.due_s
        if is_due or judged.messages.keys() - messages.keys():
            began_s = time.thread_time()
            verdict = diagnose(in_end_order(window for key in parts for window in recent().get(key, ())))
            gap_s = min((time.thread_time() - began_s) / _VERDICT_CORES, _LONGEST_GAP_S)
            judged = self._judged[job] = _Judged(verdict, messages, time.monotonic() + gap_s)
        return judged.verdict


def _with_known_hang(verdict: Verdict, parts: Collection[_Attachment]) -> Verdict:
    """The daemons have watched for longer. One of them alone may take another node's long pause for a hang."""
    hangs = [part for part in parts if part.verdict.outcome == OUTCOME_HUNG and not part.ended]
    is_believed = len(hangs) == len(parts) or verdict.outcome == OUTCOME_CANNOT_TELL
    if not (hangs and is_believed):
        return verdict
    if verdict.outcome == OUTCOME_HUNG:
        return backdated(verdict, max(part.verdict.findings[0].since_unix_ns for part in hangs))
    return as_seen_on(hangs[0].host, hangs[0].verdict)
