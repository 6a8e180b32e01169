"""Who holds the GIL. It takes a py-spy of its own, so it is watched closely only while threads compete."""

import contextlib
from collections.abc import Collection

from opprofd.analysis.errors import OpprofdError
from opprofd.analysis.units import SECOND
from opprofd.daemon.sources.base import now_ns
from opprofd.daemon.sources.python_stacks.formats import ThreadSamples
from opprofd.daemon.sources.python_stacks.recorder import Recorder
from opprofd.daemon.targets.target import Target

_HZ = 25
_QUIET_PERIOD_NS = 30 * SECOND
_PATIENCE_NS = 30 * SECOND
# A thread that is starved of the GIL uses little CPU, so little is enough to count as competing.
_COMPETING_LOAD = 0.01


class GilWatch:
    """Only moments with a holder are written, so each look is for a set number of moments, not a set time."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._recorder: Recorder | None = None
        self._next_ns = 0
        self.cpu_ns = 0

    def begin_if_due(self, loads: Collection[float], training_is_busiest: bool, python_hz: float) -> None:
        """`loads` are the cores that each Python thread has just used."""
        busy = sum(load >= _COMPETING_LOAD for load in loads)
        contested = busy >= 2 or (busy == 1 and not training_is_busiest)
        if self._recorder is None and (contested or now_ns() >= self._next_ns):
            self._next_ns = now_ns() + _QUIET_PERIOD_NS
            with contextlib.suppress(OpprofdError):
                self._recorder = Recorder(self._target, max(2, min(_HZ, python_hz)), 1, gil_only=True)

    def take(self) -> tuple[list[ThreadSamples], int, int] | None:
        """Once a look has ended: the holders, the number of moments read, and the time each stands for."""
        recorder = self._recorder
        if recorder is None or (not recorder.spy.wait(0) and now_ns() < recorder.start_ns + _PATIENCE_NS):
            return None
        try:
            recording = recorder.read()
        except OpprofdError:
            return None
        finally:
            self.close()
        moments = recorder.hz - 1 - recording.failed  # py-spy leaves out the last
        if moments <= 0 or not self._target.alive():
            return None
        held = sum(len(thread.series) for thread in recording.threads)
        return recording.threads, max(moments, held), SECOND // recorder.hz

    def close(self) -> None:
        if self._recorder is not None:
            self._recorder.spy.close()
            self.cpu_ns += self._recorder.spy.cpu_ns
            self._recorder = None
