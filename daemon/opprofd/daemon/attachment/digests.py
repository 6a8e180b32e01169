"""What an attachment gives towards its job's verdict across nodes. Nothing is worked out until someone asks."""

import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import takewhile

from opprofd.analysis.findings.digests import digests_of, recent, standing, still_holds
from opprofd.analysis.findings.evidence.process_stats import JobStats, ProcessStats
from opprofd.analysis.window import ProcessKey, end_unix_ns
from opprofd.common.units import SECOND
from opprofd.protos.v1.digest_pb2 import Digest, RankDigest
from opprofd.protos.v1.service_pb2 import Attachment
from opprofd.protos.v1.verdict_pb2 import Finding, Verdict
from opprofd.protos.v1.window_pb2 import Window

Stored = Mapping[ProcessKey, Sequence[bytes]]

OVERDUE_NS = 60 * SECOND
"""A trainer whose latest window is older, beyond the pause of a duty cycle, is no longer observed."""
_CORES = 0.003
_LONGEST_GAP_S = 30
_GAP_OF_AGE = 0.25


class Digests:
    """`history` gives each process's serialized windows, oldest first, and the latest verdict."""

    def __init__(self, history: Callable[[], tuple[Stored, Verdict]]) -> None:
        self._history = history
        self._lock = threading.Lock()
        self._began_s, self._due_s = time.monotonic(), 0.0
        self._figures: dict[ProcessKey, RankDigest] = {}
        self._lasting: list[Finding] = []

    def digest(self, attachment: Attachment, now_unix_ns: int) -> Digest:
        since_unix_ns = now_unix_ns - OVERDUE_NS - attachment.settings.every_ns
        stored, verdict = self._history()
        trainers = [
            one
            for one in _latest(stored).trainers
            if one.windows[-1].last or end_unix_ns(one.windows[-1]) >= since_unix_ns
        ]
        live = [one for one in trainers if not one.windows[-1].last]
        with self._lock:
            if time.monotonic() >= self._due_s or any(one.key not in self._figures for one in live):
                self._renew(live, stored, verdict)
            digest = Digest(attachment_id=attachment.id, job=attachment.job, lasting_findings=self._lasting)
            for one in trainers:
                digest.ranks.append(standing(one.windows[-1]))
                if one in live:
                    digest.ranks[-1].MergeFrom(self._figures[one.key])
        return digest

    def windows(self, pids: Collection[int]) -> Iterator[list[Window]]:
        """The recent ones of these trainers and their workers, a process at a time."""
        stored, _ = self._history()
        job = _latest(stored)
        for one in (one for one in job.trainers if one.process.pid in pids):
            own = recent(_latest_first(stored[one.key]))
            yield own
            for helper in job.helpers(one):
                yield _since(own[0].start_unix_ns, stored[helper.key])

    def _renew(self, live: list[ProcessStats], stored: Stored, verdict: Verdict) -> None:
        began_s = time.thread_time()
        figures = digests_of([recent(_latest_first(stored[one.key])) for one in live], verdict)
        self._figures = {one.key: own for one, own in zip(live, figures, strict=True)}
        by_pid = {key.pid: windows for key, windows in stored.items()}
        self._lasting = [
            finding
            for finding in verdict.findings
            if still_holds(finding, map(Window.FromString, by_pid.get(finding.pid, ())))
        ]
        now_s, cost_s = time.monotonic(), time.thread_time() - began_s
        self._due_s = now_s + min(cost_s / _CORES, _LONGEST_GAP_S, _GAP_OF_AGE * (now_s - self._began_s))


def _latest(stored: Stored) -> JobStats:
    return JobStats([Window.FromString(windows[-1]) for windows in stored.values()])


def _latest_first(stored: Sequence[bytes]) -> Iterator[Window]:
    return map(Window.FromString, reversed(stored))


def _since(unix_ns: int, stored: Sequence[bytes]) -> list[Window]:
    return list(takewhile(lambda window: end_unix_ns(window) > unix_ns, _latest_first(stored)))[::-1]
