"""One `py-spy record`, and the time that its samples stand for."""

import re
import time
from collections import Counter
from itertools import pairwise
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
_LATE = re.compile(rb"(\d+\.\d+)s behind in sampling")
# It tells its delay once a second, if that is over a second. Where the rate is only too high for it, the delay
# grows by less than a second each time, or by one slow sample.
_STALL_S = 1.25
_SUMMARY = re.compile(rb"Samples: \d+ Errors: (\d+)")
_OPTIONS = ("--nonblocking", "--idle", "--threads", "--full-filenames", "--format", "speedscope")

_SUSPENDED = OpprofdError("py-spy was suspended, so a part of the time has no stacks")
_STARVED = OpprofdError(
    "py-spy was kept from running, so a part of the time has no stacks", "leave opprofd more CPU"
)


class SpyOutput(NamedTuple):
    threads: list[ThreadSamples]
    failed: int
    """Moments at which no stack could be read."""
    behind: bool
    """It could not work as fast as the rate."""

    @property
    def taken(self) -> int:
        """Moments that were read. py-spy does not say, but some thread lives through them all."""
        counts: Counter[tuple[int, int]] = Counter()
        for thread in self.threads:
            counts[thread.key.native_id, thread.key.pthread] += len(thread.series)
        return max(counts.values(), default=0)

    def part(self, first: float, last: float) -> "SpyOutput":
        """From one fraction of the run to another."""
        threads = [
            ThreadSamples(key, stacks, kept)
            for key, stacks, series in self.threads
            if (kept := series[round(first * len(series)) : round(last * len(series))])
        ]
        return SpyOutput(threads, round(last * self.failed) - round(first * self.failed), self.behind)


class SpyRun:
    def __init__(self, target: Target, hz: float, seconds: int = LONGEST_S, gil_only: bool = False) -> None:
        self.hz = max(1, round(hz))
        limits = ("--rate", str(self.hz), "--duration", str(seconds), *(["--gil"] if gil_only else []))
        self.spy = PySpy(["record", *_OPTIONS, *limits, "--output", RESULT_PATH, "--pid", str(target.pid)])
        self.start_ns = now_ns()
        self.end_ns: int | None = None
        """With `start_ns`, the time in which it sampled."""
        self._stopped_at = 0.0

    def await_start(self, most_cpu_ns: float) -> bool:
        """False if it gave up, or used more CPU time than that in trying."""
        deadline, asked_ns = time.monotonic() + _START_TIMEOUT_S, self.start_ns
        while not self.spy.wait(_START_POLL_S, until=_STARTED):
            if self.spy.cpu_so_far_ns() > most_cpu_ns or time.monotonic() > deadline:
                return False
            asked_ns = now_ns()
        # If it is later than that, we were held up, and py-spy has been sampling meanwhile.
        self.start_ns = min(now_ns(), asked_ns + round(_START_POLL_S * SECOND))
        return _STARTED in self.spy.output

    def stop(self) -> None:
        ended_early = self.spy.wait(0)
        self.spy.interrupt()
        end_ns = now_ns()
        if ended_early and _SUMMARY.search(self.spy.output):
            # It learns that the process has gone at its next sample, and then writes its file.
            end_ns -= self.spy.result_age_ns() + SECOND // self.hz
        self.end_ns = max(end_ns, self.start_ns)
        self._stopped_at = time.monotonic()

    def seconds_since_stop(self) -> float:
        return time.monotonic() - self._stopped_at

    def read(self) -> SpyOutput:
        """Refuses a run that stalled.

        py-spy makes up for the samples that it missed in one burst, which shows one moment in the place of many.
        Its samples bear no times, so the burst cannot be cut out.
        """
        summary = _SUMMARY.search(self.spy.output)
        if summary is None:
            raise OpprofdError("py-spy was killed or hung, and a window of its samples was lost")
        if self.spy.was_stopped:
            raise OpprofdError(*_SUSPENDED.args)
        delays_s = [0, *map(float, _LATE.findall(self.spy.output))]
        jump_s = max((later - earlier for earlier, later in pairwise(delays_s)), default=0)
        if jump_s > max(_STALL_S, self.spy.cpu_ns / SECOND):
            raise OpprofdError(*_STARVED.args)
        return SpyOutput(parse_record(self.spy.result()), int(summary[1]), len(delays_s) > 1)
