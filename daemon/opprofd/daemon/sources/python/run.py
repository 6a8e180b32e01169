"""One `py-spy record`, and the time that its samples stand for."""

import re
import time
from collections import Counter
from typing import NamedTuple

from opprofd.common.errors import OpprofdError
from opprofd.common.units import SECOND
from opprofd.daemon.sources.base import now_ns
from opprofd.daemon.sources.python.formats import ThreadSamples, parse_record
from opprofd.daemon.sources.python.pyspy import RESULT_PATH, PySpy
from opprofd.daemon.targets.target import Target

# py-spy keeps its samples in memory, so it must not run on while the daemon is suspended.
LONGEST_S = 120
_START_TIMEOUT_S = 20.0
_START_POLL_S = 0.1
_STARTED = b"Sampling process"
_LATE = b"behind in sampling"  # by over a second
_SUMMARY = re.compile(rb"Samples: \d+ Errors: (\d+)")
_OPTIONS = ("--nonblocking", "--idle", "--threads", "--full-filenames", "--format", "speedscope")


class SpyOutput(NamedTuple):
    threads: list[ThreadSamples]
    failed: int
    """Moments at which no stack could be read."""
    bunched: bool
    """It fell behind and then caught up, so some samples show one moment in the place of many."""

    @property
    def taken(self) -> int:
        """Moments that were read. py-spy does not say, but some thread lives through them all."""
        counts: Counter[tuple[int, int]] = Counter()
        for thread in self.threads:
            counts[thread.key.native_id, thread.key.pthread] += len(thread.series)
        return max(counts.values(), default=0)


class SpyRun:
    def __init__(self, target: Target, hz: float, seconds: int = LONGEST_S, gil_only: bool = False) -> None:
        self.hz = max(1, round(hz))
        limits = ("--rate", str(self.hz), "--duration", str(seconds), *(["--gil"] if gil_only else []))
        self.spy = PySpy(["record", *_OPTIONS, *limits, "--output", RESULT_PATH, "--pid", str(target.pid)])
        self.start_ns = now_ns()
        self.end_ns: int | None = None
        self.ended_early = False
        self._stopped_at = 0.0

    def await_start(self, most_cpu_ns: float) -> bool:
        """False if it gave up, or used more CPU time than that in trying."""
        deadline = time.monotonic() + _START_TIMEOUT_S
        while not self.spy.wait(_START_POLL_S, until=_STARTED):
            if self.spy.cpu_so_far_ns() > most_cpu_ns or time.monotonic() > deadline:
                return False
        self.start_ns = now_ns()
        return _STARTED in self.spy.output

    def stop(self, end_ns: int) -> None:
        """Its samples will stand for the time up to `end_ns`, unless it had ended before."""
        self.ended_early = self.spy.wait(0)
        if self.ended_early and _SUMMARY.search(self.spy.output):
            # It learns that the process has gone at its next sample, and then writes its file.
            end_ns = min(end_ns, now_ns() - self.spy.result_age_ns() - SECOND // self.hz)
        self.spy.interrupt()
        self.end_ns = max(end_ns, self.start_ns)
        self._stopped_at = time.monotonic()

    def seconds_since_stop(self) -> float:
        return time.monotonic() - self._stopped_at

    def read(self) -> SpyOutput:
        summary = _SUMMARY.search(self.spy.output)
        if summary is None:
            raise OpprofdError("py-spy was killed or hung, and a window of its samples was lost")
        return SpyOutput(parse_record(self.spy.result()), int(summary[1]), _LATE in self.spy.output)
