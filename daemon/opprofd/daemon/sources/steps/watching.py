"""What the two counters that use watchpoints share: the job's interpreter, and the steps that await a window."""

import errno
import time
from abc import abstractmethod

from opprofd.analysis.window import Draft
from opprofd.common.errors import OpprofdError
from opprofd.common.units import SECOND
from opprofd.daemon.sources.base import SourceHealth, degraded, off, ok
from opprofd.daemon.sources.cpython import Interpreter
from opprofd.daemon.sources.cpython.modules import Modules
from opprofd.daemon.sources.native import permissions
from opprofd.daemon.sources.native.perf.event import NoRingError
from opprofd.daemon.sources.steps.counter import StepCounter
from opprofd.daemon.sources.steps.functions import Functions, Site
from opprofd.daemon.sources.steps.probe import Probe
from opprofd.daemon.sources.steps.series import Row
from opprofd.daemon.targets.target import Target

_NO_REGISTER = degraded(
    "the job's debug registers are taken, so its steps are not counted", "detach the debugger"
)


class Job:
    """The readers of one run of one program."""

    def __init__(self, target: Target) -> None:
        self.interpreter = Interpreter(target)
        self.modules = Modules(self.interpreter)
        self.functions = Functions(self.interpreter)

    def is_gone(self) -> bool:
        """The process has ended, or called exec."""
        return not self.interpreter.memory.read_some(self.interpreter.runtime.start, 1)


class WatchingCounter(StepCounter):
    method = "watchpoint"

    def __init__(self, target: Target) -> None:
        self._target = target
        self._job: Job | None = None
        self._problem: SourceHealth | None = None
        self._rows: list[Row] = []

    def poll(self) -> int:
        if self._job is None:
            try:
                self._job, self._problem = Job(self._target), None
            except OpprofdError as error:
                self._problem = off(*error.args) if self._target.alive() else None
                return SECOND
        wait_ns = self._work(self._job, time.monotonic_ns())
        if self._job.is_gone():
            self._catch_up(self._job, last=True)
            self.close()
        return wait_ns

    def write(self, draft: Draft, last: bool) -> SourceHealth:
        if self._job is not None:
            self._catch_up(self._job, last)
        for row in self._rows:
            if row.steps or row.observed_ns:
                row.write(draft)
        self._rows = [row for row in self._rows if not row.retired]
        return self._problem or ok()

    def close(self) -> None:
        self._reset()
        if self._job is not None:
            self._job.interpreter.close()
            self._job = None

    @abstractmethod
    def _work(self, job: Job, now_ns: int) -> int:
        """As `poll`."""

    @abstractmethod
    def _catch_up(self, job: Job, last: bool) -> None:
        """Moves the steps that have ended into the rows."""

    @abstractmethod
    def _reset(self) -> None:
        """Closes every probe, and forgets the choice of line."""

    def _row(self, site: Site, is_optimizer: bool = False, inner: bool = False) -> Row:
        """A window has one row for a line, however often that is armed."""
        new = Row(site, is_optimizer, inner)
        row = next((row for row in self._rows if row.key == new.key), new)
        row.retired = False
        if row is new:
            self._rows.append(row)
        return row

    def _arm(self, job: Job, tid: int, site: Site, wakes: bool = False) -> Probe | None:
        if job.interpreter.code(site.code.address) is not site.code:
            return None
        try:
            return Probe(job.interpreter, tid, site, wakes)
        except ProcessLookupError:
            pass
        except (OSError, NoRingError) as error:
            is_full = isinstance(error, OSError) and error.errno == errno.ENOSPC
            self._problem = _NO_REGISTER if is_full else permissions.perf_refusal(error)
        return None
