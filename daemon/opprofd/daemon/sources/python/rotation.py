"""py-spy writes only when it ends, so its runs are rotated: the next starts before the last stops."""

import math
from collections.abc import Iterator

from opprofd.common.errors import OpprofdError
from opprofd.common.units import SECOND
from opprofd.daemon.sources.base import now_ns
from opprofd.daemon.sources.python.batch import SLACK_NS, Batch
from opprofd.daemon.sources.python.failures import explain
from opprofd.daemon.sources.python.run import SpyRun
from opprofd.daemon.sources.python.snapshot import take_snapshot
from opprofd.daemon.targets import permissions
from opprofd.daemon.targets.target import Target

# py-spy needs two more samples to stop. At a low rate we do not wait, and its samples come a window late.
_PROMPT_HZ = 8
_PROMPT_WAIT_S = 3.0
_SLOW_WAIT_S = 0.3
_STOP_TIMEOUT_S = 15.0
_LONGEST_BACKOFF_NS = 30 * SECOND
_PROMPT_START_CPU_NS = SECOND // 3


class Rotation:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._running: SpyRun | None = None
        self._stopping: list[SpyRun] = []
        self._cut_ns = 0
        self._covered_ns = 0
        """The end of the last batch that was given out."""
        self._held_over: list[Batch] = []
        self._backoff_ns = 0
        self._next_attempt_ns = 0
        self.problem: OpprofdError | None = None
        """Why no py-spy is running."""
        self.cpu_ns = 0

    @property
    def running(self) -> bool:
        return self._running is not None

    def rotate(self, end_ns: int, hz: float | None) -> None:
        """Ends the current run, for a window that ends at `end_ns`, and goes on at `hz` unless that is None."""
        self._cut_ns = end_ns
        last, self._running = self._running, None
        if last is not None:
            self._stopping.append(last)
        if hz is not None and self._target.alive() and now_ns() >= self._next_attempt_ns:
            self._running = self._begin(hz)
        if last is not None:
            last.stop()

    def gather(self, final: bool) -> tuple[list[Batch], list[tuple[OpprofdError, int]]]:
        """The runs that have ended, and for each one that was lost, why and how many samples."""
        batches, losses, self._held_over = self._held_over, [], []
        for run in list(self._stopping):
            left_s = _STOP_TIMEOUT_S - run.seconds_since_stop()
            wait_s = _PROMPT_WAIT_S if run.hz >= _PROMPT_HZ else _SLOW_WAIT_S
            if not run.spy.wait(left_s if final else wait_s) and not final and left_s > 0:
                continue
            self._stopping.remove(run)
            duration_ns = (run.end_ns or run.start_ns) - run.start_ns
            try:
                batches.append(Batch(run.read(), run.start_ns, duration_ns, run.hz))
            except OpprofdError as error:
                losses.append((error, duration_ns * run.hz // SECOND))
            finally:
                self._release(run)
        fitted = list(self._fit_to_window(batches))
        if final:
            self._covered_ns, self._held_over = 0, []
        return fitted, losses

    def _fit_to_window(self, batches: list[Batch]) -> Iterator[Batch]:
        """If we are held up as one run takes over, the last runs on past the window, and the two overlap."""
        for batch in batches:
            start_ns = batch.start_ns if batch.start_ns > self._covered_ns + SLACK_NS else self._covered_ns
            end_ns = min(batch.end_ns, self._cut_ns)
            if batch.end_ns > self._cut_ns + SLACK_NS:
                self._held_over.append(batch.between(max(batch.start_ns, end_ns), batch.end_ns))
            if start_ns < end_ns:
                self._covered_ns = end_ns
                yield batch.between(start_ns, end_ns)

    def close(self) -> None:
        for run in filter(None, [self._running, *self._stopping]):
            self._release(run)
        self._running, self._stopping = None, []

    def _begin(self, hz: float) -> SpyRun | None:
        try:
            run = self._launch(hz)
        except OpprofdError as error:
            self.problem = error
            self._next_attempt_ns = now_ns() + self._backoff_ns
            self._backoff_ns = min(2 * self._backoff_ns + SECOND // 2, _LONGEST_BACKOFF_NS)
            return None
        self.problem, self._backoff_ns = None, 0
        return run

    def _launch(self, hz: float) -> SpyRun:
        """`record` tries twenty times before it names a failure, so at the first doubt `dump` is asked."""
        if not permissions.may_read_memory(self._target.pid):
            raise permissions.denial(self._target.pid)
        for most_cpu_ns in (math.inf,) if self.problem else (_PROMPT_START_CPU_NS, math.inf):
            if most_cpu_ns == math.inf:
                take_snapshot(self._target, on_cost=self._add_cost)
            run = SpyRun(self._target, hz)
            if run.await_start(most_cpu_ns):
                return run
            self._release(run)
        raise explain(self._target, bytes(run.spy.output))

    def _add_cost(self, cpu_ns: int) -> None:
        self.cpu_ns += cpu_ns

    def _release(self, run: SpyRun) -> None:
        run.spy.close()
        self.cpu_ns += run.spy.cpu_ns
