"""Keeps series for as long as their job lives, and those of a GPU's fault for a while longer."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from prometheus_client.registry import Collector

from opprofd.analysis.window.jobs import UNNAMED, JobKey
from opprofd.common.metrics import Labels, MetricSample, SampleCollector, labels_of
from opprofd.common.units import SECOND
from opprofd.daemon.api.metrics.catalogue import HELP
from opprofd.daemon.api.metrics.series import SeriesGroup, group_labels, verdict_samples
from opprofd.protos.v1.service_pb2 import StreamWindowsResponse
from opprofd.protos.v1.window_pb2 import Window

MAX_GROUPS = 128
FAULTS_KEPT_NS = 300 * SECOND


@dataclass
class _Attachment:
    job: JobKey = UNNAMED
    groups: dict[Labels, SeriesGroup] = field(default_factory=dict)
    group_of_pid: dict[int, Labels] = field(default_factory=dict)
    verdict: list[MetricSample] = field(default_factory=list)

    def labelled(self, labels: Labels) -> Labels:
        """The job is added last, so that no counter starts anew when an attachment learns which it is."""
        return labels + labels_of(training_job=self.job.id)


class _Faults(NamedTuple):
    """Those of a trainer that has ended, perhaps of them, before any scrape."""

    until_ns: int
    attachment_id: str
    labels: Labels
    group: SeriesGroup


class Exporter:
    def __init__(
        self,
        host: str,
        own_samples: Callable[[], Iterable[MetricSample]],
        clock_ns: Callable[[], int] = time.monotonic_ns,
    ) -> None:
        self._host = labels_of(host=host)
        self._own_samples = own_samples
        self._clock_ns = clock_ns
        self._lock = threading.Lock()
        self._attachments: dict[str, _Attachment] = {}
        self._faults: deque[_Faults] = deque(maxlen=MAX_GROUPS)
        self._dropped_windows = 0

    def observe(self, message: StreamWindowsResponse) -> None:
        with self._lock:
            attachment = self._attachments.setdefault(message.attachment_id, _Attachment())
            attachment.verdict = list(verdict_samples(message.verdict))
            for window in message.windows:
                self._add(attachment, window)
            if message.end_reason:
                for pid in list(attachment.group_of_pid):
                    self._leave(attachment, message.attachment_id, pid)
                del self._attachments[message.attachment_id]

    def visible_to(self, may_see: Callable[[str], bool] | None) -> Collector:
        """None sees all. A user sees the attachments whose ids pass, and none of the node's own figures."""
        return SampleCollector(HELP, partial(self._snapshot, may_see))

    def _add(self, attachment: _Attachment, window: Window) -> None:
        pid, labels = window.process.pid, group_labels(window)
        attachment.job = JobKey.of(window.process.job)
        if attachment.group_of_pid.get(pid) != labels:  # its role has become clear
            self._leave(attachment, window.attachment_id, pid)
        if labels not in attachment.groups:
            if not self._make_room(attachment.job.user):
                self._dropped_windows += 1
                return
            attachment.groups[labels] = SeriesGroup()
        attachment.group_of_pid[pid] = labels
        attachment.groups[labels].add(window)
        if window.last:
            self._leave(attachment, window.attachment_id, pid)

    def _make_room(self, user: str) -> bool:
        """At the bound, the user with the most groups gives up their newest, so that none shuts the others out."""
        held = Counter(other.job.user for other in self._attachments.values() for _ in other.groups)
        if held.total() < MAX_GROUPS:
            return True
        [(largest, count)] = held.most_common(1)
        if count <= held[user] + 1:
            return False
        giver = next(
            one for one in reversed(self._attachments.values()) if one.job.user == largest and one.groups
        )
        labels, _ = giver.groups.popitem()
        giver.group_of_pid = {pid: own for pid, own in giver.group_of_pid.items() if own != labels}
        return True

    def _leave(self, attachment: _Attachment, attachment_id: str, pid: int) -> None:
        if (labels := attachment.group_of_pid.pop(pid, None)) is None:
            return
        if "pid" not in dict(labels):
            attachment.groups[labels].forget(pid)
        elif (group := attachment.groups.pop(labels)).faulty_gpus:
            until_ns = self._clock_ns() + FAULTS_KEPT_NS
            self._faults.append(_Faults(until_ns, attachment_id, attachment.labelled(labels), group))

    def _snapshot(self, may_see: Callable[[str], bool] | None) -> Iterable[MetricSample]:
        with self._lock:
            # A trainer that is profiled again takes the place of what was kept of it.
            return {sample[:2]: sample for sample in self._samples(may_see)}.values()

    def _samples(self, may_see: Callable[[str], bool] | None) -> Iterator[MetricSample]:
        sees_all = may_see is None
        if sees_all:
            dropped = MetricSample("metrics_dropped_windows_total", (), self._dropped_windows)
            yield from (sample.within(self._host) for sample in (*self._own_samples(), dropped))
        for until_ns, attachment_id, labels, group in self._faults:
            if self._clock_ns() < until_ns and (may_see is None or may_see(attachment_id)):
                yield from (sample.within(labels) for sample in group.faults(sees_all))
        for attachment_id, attachment in self._attachments.items():
            if may_see is None or may_see(attachment_id):
                shared = self._host + labels_of(attachment=attachment_id, user=attachment.job.user)
                yield from (sample.within(attachment.labelled(shared)) for sample in attachment.verdict)
                for labels, group in attachment.groups.items():
                    whole = attachment.labelled(labels)
                    yield from (sample.within(whole) for sample in group.samples(sees_all))
