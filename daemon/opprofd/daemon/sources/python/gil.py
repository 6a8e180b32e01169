"""Who holds the GIL. It takes a py-spy of its own, so it is watched closely only while threads compete."""

import contextlib
from collections.abc import Mapping

from opprofd.common.errors import OpprofdError
from opprofd.common.units import SECOND
from opprofd.daemon.sources.base import Plan, now_ns
from opprofd.daemon.sources.python.formats import ThreadSamples
from opprofd.daemon.sources.python.run import SpyRun
from opprofd.daemon.targets.target import Target

_HZ = 25
_COMPETING_PERIOD_NS, _QUIET_PERIOD_NS = 5 * SECOND, 30 * SECOND
_TIMEOUT_NS = 30 * SECOND
# A thread that is starved of the GIL uses little CPU, so little is enough to count as competing.
_COMPETING_LOAD = 0.01
_SURGE = 4


class GilSampler:
    """Only moments with a holder are written, so each run is for a set number of moments, not a set time."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._run: SpyRun | None = None
        self._watched_ns = 0
        self._watched_loads: Mapping[int, float] = {}
        self.cpu_ns = 0

    def begin_if_due(self, loads: Mapping[int, float], training_tid: int, python_hz: float) -> None:
        """`loads` are the cores that each Python thread has just used."""
        # py-spy refuses a free-threaded Python, and only after twenty costly attempts.
        if self._run is not None or self._target.process.python_version.endswith("t"):
            return
        busy = {tid for tid, load in loads.items() if load >= _COMPETING_LOAD}
        # A thread that has only now become busy would seem never to hold the GIL.
        surged = any(loads[tid] > _SURGE * self._watched_loads.get(tid, 0) for tid in busy)
        period_ns = _COMPETING_PERIOD_NS if busy - {training_tid} else _QUIET_PERIOD_NS
        if surged or now_ns() >= self._watched_ns + period_ns:
            self._watched_ns, self._watched_loads = now_ns(), loads
            hz = max(2, _HZ * min(1, python_hz / Plan().python_hz))
            with contextlib.suppress(OpprofdError):
                self._run = SpyRun(self._target, hz, 1, gil_only=True)

    def take(self) -> tuple[list[ThreadSamples], int, int] | None:
        """Once a run has ended: the holders, the number of moments read, and the time each stands for."""
        run = self._run
        if run is None or (not run.spy.wait(0) and now_ns() < run.start_ns + _TIMEOUT_NS):
            return None
        try:
            output = run.read()
        except OpprofdError:
            return None
        finally:
            self.close()
        moments = run.hz - 1 - output.failed  # py-spy leaves out the last
        if moments <= 0 or not self._target.alive():
            return None
        held = sum(len(thread.series) for thread in output.threads)
        return output.threads, max(moments, held), SECOND // run.hz

    def close(self) -> None:
        if self._run is not None:
            self._run.spy.close()
            self.cpu_ns += self._run.spy.cpu_ns
            self._run = None
