"""Counting by watchpoints: a watcher for each program that the process runs, and the rows that it fills."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from opprofd.analysis.window import Draft
from opprofd.common.errors import NotFoundError, OpprofdError
from opprofd.common.units import SECOND
from opprofd.daemon.sources.base import SourceHealth, off, ok
from opprofd.daemon.sources.cpython import Interpreter
from opprofd.daemon.sources.cpython.modules import Modules
from opprofd.daemon.sources.steps.choosing.functions import Functions
from opprofd.daemon.sources.steps.counter import StepCounter
from opprofd.daemon.sources.steps.series import Rows
from opprofd.daemon.targets.target import Target


class Watcher(ABC):
    def __init__(self, target: Target, rows: Rows) -> None:
        self._target = target
        self._rows = rows
        self._interpreter = Interpreter(target)
        self._modules = Modules(self._interpreter)
        self._functions = Functions(self._interpreter)

    @property
    @abstractmethod
    def problem(self) -> SourceHealth | None: ...

    @abstractmethod
    def poll(self) -> int:
        """As that of a StepCounter."""

    def wake_fd(self) -> int | None:
        return None

    @abstractmethod
    def catch_up(self, last: bool) -> None:
        """Moves the steps that have ended into the rows."""

    def is_gone(self) -> bool:
        """The process has ended, or called exec."""
        return not self._interpreter.memory.read_some(self._interpreter.runtime.start, 1)

    def close(self) -> None:
        self._interpreter.close()


class WatchpointCounter(StepCounter):
    method = "watchpoint"

    def __init__(self, target: Target, make_watcher: Callable[[Target, Rows], Watcher]) -> None:
        self._target = target
        self._make_watcher = make_watcher
        self._watcher: Watcher | None = None
        self._problem: SourceHealth | None = None
        self._rows = Rows()

    def poll(self) -> int:
        if self._watcher is not None and self._watcher.is_gone():
            self._catch_up(last=True)
            self.close()
        if self._watcher is None:
            try:
                self._watcher = self._make_watcher(self._target, self._rows)
            except OpprofdError as error:
                if self._target.alive() and not isinstance(error, NotFoundError):
                    self._problem = off(*error.args)
                return SECOND
        return self._watcher.poll()

    def wake_fd(self) -> int | None:
        return self._watcher.wake_fd() if self._watcher else None

    def write(self, draft: Draft, last: bool) -> SourceHealth:
        self._catch_up(last)
        self._rows.write(draft)
        return self._problem or ok()

    def close(self) -> None:
        if self._watcher is not None:
            self._watcher.close()
            self._watcher = None

    def _catch_up(self, last: bool) -> None:
        if self._watcher is not None:
            self._watcher.catch_up(last)
            self._problem = self._watcher.problem
