"""py-spy writes only when it ends, so its runs form a relay: the next starts before the last stops."""

import math
from typing import NamedTuple

from opprofd.analysis.errors import OpprofdError
from opprofd.analysis.units import SECOND
from opprofd.daemon.sources.base import now_ns
from opprofd.daemon.sources.python_stacks.failures import explain
from opprofd.daemon.sources.python_stacks.recorder import Recorder, Recording
from opprofd.daemon.sources.python_stacks.snapshot import take_snapshot
from opprofd.daemon.targets import permissions
from opprofd.daemon.targets.target import Target

# py-spy needs two more samples to stop. At a low rate we do not wait, and its samples come a window late.
_PROMPT_HZ = 8
_PROMPT_WAIT_S = 3.0
_SLOW_WAIT_S = 0.3
_STOP_PATIENCE_S = 15.0
_LONGEST_BACKOFF_NS = 30 * SECOND
_PROMPT_START_CPU_NS = SECOND // 3
# Above this share of failed moments, the time that they stand for is not given to the others.
MOST_FAILED_SHARE = 0.25


class Leg(NamedTuple):
    """What one run of py-spy brought back."""

    recording: Recording
    start_ns: int
    duration_ns: int
    hz: int
    suspended: bool

    @property
    def mostly_read(self) -> bool:
        return self.recording.failed <= MOST_FAILED_SHARE * (self.recording.taken + self.recording.failed)

    @property
    def sample_ns(self) -> float:
        """py-spy samples at random moments, so the time is measured and shared out, not counted up."""
        moments = self.recording.taken + (0 if self.mostly_read else self.recording.failed)
        share_ns = self.duration_ns / max(1, moments)
        return min(share_ns, SECOND / self.hz) if self.suspended else share_ns


class Relay:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._running: Recorder | None = None
        self._stopping: list[Recorder] = []
        self._backoff_ns = 0
        self._next_attempt_ns = 0
        self.problem: OpprofdError | None = None
        """Why no py-spy is running."""
        self.cpu_ns = 0

    @property
    def running(self) -> bool:
        return self._running is not None

    def hand_over(self, end_ns: int, hz: float | None) -> None:
        """Ends the current run as of `end_ns`, and goes on at `hz` unless that is None."""
        last, self._running = self._running, None
        if last is not None:
            self._stopping.append(last)
        if hz is not None and self._target.alive() and now_ns() >= self._next_attempt_ns:
            self._running = self._begin(hz)
        if last is not None:
            last.stop(end_ns)
            if self._running is not None and not last.ended_early:
                self._running.start_ns = max(end_ns, last.start_ns)

    def gather(self, final: bool) -> tuple[list[Leg], list[tuple[OpprofdError, int]]]:
        """The runs that have ended, and for each one that was lost, why and how many samples."""
        legs, losses = [], []
        for recorder in list(self._stopping):
            patience_s = _STOP_PATIENCE_S - recorder.seconds_since_stop()
            wait_s = _PROMPT_WAIT_S if recorder.hz >= _PROMPT_HZ else _SLOW_WAIT_S
            if not recorder.spy.wait(patience_s if final else wait_s) and not final and patience_s > 0:
                continue
            self._stopping.remove(recorder)
            duration_ns = (recorder.end_ns or recorder.start_ns) - recorder.start_ns
            try:
                recording = recorder.read()
                legs.append(
                    Leg(recording, recorder.start_ns, duration_ns, recorder.hz, recorder.spy.was_stopped)
                )
            except OpprofdError as error:
                losses.append((error, duration_ns * recorder.hz // SECOND))
            finally:
                self._release(recorder)
        return legs, losses

    def close(self) -> None:
        for recorder in filter(None, [self._running, *self._stopping]):
            self._release(recorder)
        self._running, self._stopping = None, []

    def _begin(self, hz: float) -> Recorder | None:
        try:
            recorder = self._launch(hz)
        except OpprofdError as error:
            self.problem = error
            self._next_attempt_ns = now_ns() + self._backoff_ns
            self._backoff_ns = min(2 * self._backoff_ns + SECOND // 2, _LONGEST_BACKOFF_NS)
            return None
        self.problem, self._backoff_ns = None, 0
        return recorder

    def _launch(self, hz: float) -> Recorder:
        """`record` tries twenty times before it names a failure, so at the first doubt `dump` is asked."""
        if not permissions.may_read_memory(self._target.pid):
            raise permissions.denial(self._target.pid)
        for most_cpu_ns in (math.inf,) if self.problem else (_PROMPT_START_CPU_NS, math.inf):
            if most_cpu_ns == math.inf:
                take_snapshot(self._target, attempts=1, on_cost=self._add_cost)
            recorder = Recorder(self._target, hz)
            if recorder.await_start(most_cpu_ns):
                return recorder
            self._release(recorder)
        raise explain(self._target, bytes(recorder.spy.output))

    def _add_cost(self, cpu_ns: int) -> None:
        self.cpu_ns += cpu_ns

    def _release(self, recorder: Recorder) -> None:
        recorder.spy.close()
        self.cpu_ns += recorder.spy.cpu_ns
