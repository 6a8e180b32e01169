"""What happens to an attachment's interval on its way out: triggers, then the verdict, then everyone gets it."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from opprofd.analysis.findings import diagnose
from opprofd.analysis.findings.evidence.progress.stalls import steps_ended
from opprofd.analysis.window import JOB_ENDED
from opprofd.analysis.window.history import History
from opprofd.daemon.attachment.digests import Digests, Stored
from opprofd.daemon.attachment.triggers import Triggers
from opprofd.protos.v1.service_pb2 import StreamWindowsResponse
from opprofd.protos.v1.verdict_pb2 import OUTCOME_HUNG, Verdict

log = logging.getLogger(__name__)

Sink = Callable[[StreamWindowsResponse], object]

_VERDICT_CORES = 0.001
_GAP_OF_AGE = 0.75  # a new attachment is being watched, and each window still tells much
_LONGEST_VERDICT_GAP_S = 60
_LONGEST_STALLED_GAP_S = 20  # while no step ends, since it may be hung
MAX_BACKLOG = 64


class Publisher:
    """On a thread of its own, so that the disk and the findings never delay the schedule."""

    def __init__(self, triggers: Triggers, sinks: Sequence[Sink]) -> None:
        self._steps: list[Sink] = [
            lambda message: triggers.observe(list(message.windows)),
            self._judge,
            *sinks,
        ]
        self._history = History(recent=48, per_level=8, ended_workers=32, ended_trainers=32)
        self._history_lock = threading.Lock()
        self.digests = Digests(self._snapshot)
        self._verdict = Verdict()
        self._judged_s = self._gap_s = 0.0
        self._began_s = time.monotonic()
        self._thread = ThreadPoolExecutor(1, "publisher")
        self._places = threading.Semaphore(MAX_BACKLOG)
        self._dropped_windows = 0

    def publish(self, message: StreamWindowsResponse) -> None:
        """Behind a disk that hangs, intervals are dropped, and the next one that goes out says so."""
        if not (self._places.acquire(blocking=False) or message.end_reason):
            self._dropped_windows += len(message.windows) + message.dropped_windows
            return
        message.dropped_windows += self._dropped_windows
        self._dropped_windows = 0
        self._thread.submit(self._deliver, message)
        if message.end_reason:
            self._thread.shutdown(wait=False)

    def _deliver(self, message: StreamWindowsResponse) -> None:
        for step in self._steps:
            try:
                step(message)
            except Exception:
                log.exception("publishing an interval of attachment %s failed", message.attachment_id)
        self._places.release()

    def _snapshot(self) -> tuple[Stored, Verdict]:
        with self._history_lock:
            return self._history.stored(), self._verdict

    def _judge(self, message: StreamWindowsResponse) -> None:
        with self._history_lock:
            for window in message.windows:
                self._history.add(window)
        is_stepping = self._verdict.outcome != OUTCOME_HUNG and any(map(steps_ended, message.windows))
        longest_s = _LONGEST_VERDICT_GAP_S if is_stepping else _LONGEST_STALLED_GAP_S
        # The last verdict is remembered, and may tell how the job died.
        if message.end_reason == JOB_ENDED or time.monotonic() >= self._judged_s + min(
            self._gap_s, longest_s
        ):
            began_s = time.thread_time()
            self._verdict = diagnose(self._history.windows())
            self._judged_s, cost_s = time.monotonic(), time.thread_time() - began_s
            self._gap_s = min(cost_s / _VERDICT_CORES, _GAP_OF_AGE * (self._judged_s - self._began_s))
        message.verdict.CopyFrom(self._verdict)
