"""What monitors have in common."""

from __future__ import annotations

import itertools
import sys
import traceback
from abc import ABC, abstractmethod
from types import FrameType
from typing import Any, Callable

from ..hooks.guard import guarded
from ..hooks.patches import Patches
from ..hooks.torch_stacks import MOST_FRAMES, Frame, function_name
from ..window import Emit, failure


class Monitor(ABC):
    """It finds its framework in `sys.modules`, which may gain it at any time. After an error it gives up."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._patches = Patches()
        self._failed = False

    def tick(self) -> None:
        """On the agent's thread."""
        self._guarded(self.stop if self._failed else self._look)()

    def stop(self) -> None:
        """Removes its hooks. The next tick puts them back."""
        self._patches.undo()

    @abstractmethod
    def _look(self) -> None: ...

    def _guarded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return guarded(function, self._fail)

    def _fail(self, error: Exception) -> None:
        if not self._failed:
            self._failed = True
            self._emit(failure(0, error), ())


def current_stack() -> tuple[Frame, ...]:
    return stack_of(sys._getframe(1))


def stack_of(innermost: FrameType) -> tuple[Frame, ...]:
    """Outermost first."""
    frames = itertools.islice(traceback.walk_stack(innermost), MOST_FRAMES)
    return tuple(
        (function_name(frame.f_code), frame.f_code.co_filename, line or 0) for frame, line in frames
    )[::-1]
