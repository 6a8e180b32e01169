"""Following one thread's Python lines during a window, so that each operator can be tied to its line.

The frameworks cannot: Paddle records no stacks, and PyTorch's have only the line of each `def`. So a trace
function logs when each frame is entered and left and when each line begins, and the daemon joins the log
to the operators by time. Since it runs on the traced thread, it is also how a window is ended mid-step.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import threading
from time import time_ns
from types import CodeType, FrameType
from typing import Callable, Iterator, Optional, Tuple

from ..frameworks.profiler import Profiler, Watcher
from ..hooks.guard import guarded
from ..hooks.identity import ById, remember
from ..hooks.patches import WRAPPER_FILE
from ..hooks.torch_stacks import function_name
from . import resizes
from .layers import LayerNames
from .trace_function import ON_CALL, ON_LINE, ON_RETURN, WHAT_MASK, trace_function

# The log holds pairs of a time and one of these, a line number, or FIRST_PLACE minus an index into `places`.
RETURN = 0
LOST = -1
FIRST_PLACE = -2

MOST_ENTRIES = 1_000_000
JOB_ENDED = "the job ended"
_ENTRIES_FOR_A_BATCH = 10_000
_EVENTS_BETWEEN_ATTEMPTS = 16  # a window cannot end in a backward pass, which may run much Python

_IGNORED, _WITH_LINES, _WITHOUT_LINES, _WATCHED, _RESIZING = range(5)
_OURS = (os.path.dirname(os.path.dirname(__file__)), WRAPPER_FILE)
_STANDARD_LIBRARY = (os.path.dirname(contextlib.__file__) + os.sep, "<frozen ")
# Much of a model's Python time goes here, and no operator is called.
_PLUMBING = ("torch/nn/modules/module.py", "paddle/nn/layer/layers.py")
_PROBE_CALLS = 100

_Code = Tuple[int, int, Optional[Watcher]]
"""A function's kind, place and watcher."""
_UNKNOWN: _Code = (_IGNORED, 0, None)


class LineLog:
    """`end(reason)` is called when the window should end, and again and again until it has stopped this log."""

    def __init__(
        self,
        profiler: Profiler,
        sublayers: str,
        end: Callable[[str], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        self.entries: list[int] = []
        self.places: dict[tuple[str, str, int, str], int] = {}
        """The number of each function, given as its name, file, first line and the layer that it runs for."""
        self.entry_cost_ns = 0.0
        self._profiler = profiler
        self._end = end
        self._open: list[int] = []
        """The frames that the log has entered and not left, by identity."""
        self._codes: ById[_Code] = {}
        self._resizes: set[tuple[int, int]] = set()
        self._layers = LayerNames(sublayers)
        self._reason = "it reached the limit on events"
        self._limit = 2 * MOST_ENTRIES
        self._following = self._logging = self._skipping = False
        self._skip_from = sys.maxsize
        self._loader_depth = 0
        self._thread = threading.get_ident()
        self._on_main_thread = threading.get_native_id() == os.getpid()
        self._function = trace_function(self._handler(on_error), guarded(self._resume, on_error))

    def interrupt(self, reason: str) -> None:
        """From any thread: has the traced thread end the window at its next Python call or line."""
        if self._limit >= 0:
            self._reason, self._limit = reason, -1

    def follow(self) -> None:
        """Takes hold of the calling thread, and logs nothing yet."""
        self._following = True
        for frame in _frames(sys._getframe()):
            self._code(frame.f_code)
        self._function.install()

    def begin(self) -> None:
        self._logging = True
        self._measure_cost()
        self._log_stack(sys._getframe())

    def enter_loader(self) -> None:
        """A loader may run any amount of Python for few operators, so only the start of a batch is logged.

        The rest of its operators go to the line that asked for the batch.
        """
        if self._logging:
            self._loader_depth = len(self._open)
            self._skip_from = len(self.entries) + 2 * _ENTRIES_FOR_A_BATCH

    def leave_loader(self) -> None:
        self._skip_from = sys.maxsize
        if self._skipping:
            self._skipping, self._logging = False, True

    def stop(self) -> None:
        self.leave_loader()
        if self._function.installed:
            sys.settrace(None)
        elif self._logging:  # a debugger took over
            self._log_stack(None)
        self._following = self._logging = False
        self._limit = sys.maxsize
        for frame in _frames(sys._getframe()):
            frame.f_trace_lines = True

    def release(self) -> None:
        del self.entries[:]
        self.places.clear()
        self._codes.clear()
        self._layers = LayerNames("")

    def _handler(self, on_error: Callable[[Exception], None]) -> Callable[[slice], None]:
        """It runs for every call and line of the job, so it calls no Python code on the usual path."""
        entries, codes, open_frames, caller = self.entries, self._codes, self._open, sys._getframe
        log, unsafe, returned = entries.extend, self._resizes, guarded(self._profiler.returned, on_error)
        classify, watch, skip, log_stack, overdue = (
            guarded(method, on_error)
            for method in (self._classify, self._watch, self._skip_batch, self._log_stack, self._overdue)
        )

        attempts = itertools.count()

        def handle(event: slice) -> None:
            what, frame = event.stop & WHAT_MASK, caller(1)
            if what == ON_LINE:
                if self._logging:
                    log((time_ns(), frame.f_lineno or frame.f_code.co_firstlineno))
                if unsafe and (id(frame.f_code), frame.f_lineno) in unsafe:
                    overdue(frame, resizes.REASON)
            else:
                known = codes.get(id(frame.f_code))
                kind, place, _ = known[0] if known else classify(frame.f_code) or _UNKNOWN
                if what == ON_CALL:
                    frame.f_trace_lines = kind == _RESIZING or (kind == _WITH_LINES and not self._skipping)
                elif what == ON_RETURN:
                    frame.f_trace_lines = True  # a generator's frame outlasts the window
                    if kind == _WATCHED:
                        returned(frame)
                if kind == _IGNORED:
                    return
                if what == ON_CALL:
                    if kind == _WATCHED:
                        place = watch(frame) or place
                    if self._logging:
                        open_frames.append(id(frame))
                        log((time_ns(), place))
                elif self._logging:
                    # Events go missing when a signal handler raises in here, or a greenlet switches stacks.
                    if not open_frames or open_frames[-1] != id(frame):
                        log_stack(frame)
                    if what == ON_RETURN:
                        del open_frames[-1:]
                        log((time_ns(), RETURN))
                if what == ON_RETURN and frame.f_back is None:
                    overdue(frame, JOB_ENDED if self._on_main_thread else "the training thread ended")
            if len(entries) > self._limit:
                if next(attempts) % _EVENTS_BETWEEN_ATTEMPTS == 0:
                    overdue(frame, self._reason)
            elif len(entries) > self._skip_from and self._logging:
                skip()

        return handle

    def _overdue(self, frame: FrameType, reason: str) -> None:
        if not frame.f_code.co_filename.startswith(_OURS):
            self.leave_loader()
            if self._logging:
                self._logging = False
                self.entries.extend([time_ns(), LOST])
            self._end(reason)

    def _resume(self) -> None:
        """The job has had a trace function of its own for a while, and has put ours back."""
        if self._following and threading.get_ident() == self._thread:
            self._function.install()
            if self._logging:
                self._log_stack(sys._getframe())

    def _log_stack(self, top: FrameType | None) -> None:
        """Starts afresh from these frames. What ran since the latest entry has no stack."""
        now = time_ns()
        if self.entries:
            self.entries.extend([self.entries[-2], LOST])
        self._open.clear()
        for frame in reversed(list(_frames(top))):
            kind, place, _ = self._code(frame.f_code)
            frame.f_trace_lines = kind in (_WITH_LINES, _RESIZING)
            if kind != _IGNORED:
                self._open.append(id(frame))
                self.entries.extend([now, place, now, frame.f_lineno or frame.f_code.co_firstlineno])

    def _skip_batch(self) -> None:
        self.entries.extend([time_ns(), RETURN] * len(self._open[self._loader_depth :]))
        del self._open[self._loader_depth :]
        self._skipping, self._logging = True, False

    def _code(self, code: CodeType) -> _Code:
        known = self._codes.get(id(code))
        return known[0] if known else self._classify(code)

    def _classify(self, code: CodeType) -> _Code:
        file, watcher = code.co_filename, self._profiler.watcher_for(code)
        if code.co_name == "_shutdown" and file == threading.__file__:
            watcher = self._job_ends  # the last that a child of multiprocessing does before os._exit
        if watcher:
            kind = _WATCHED
        elif file.startswith(_OURS) or (file.endswith(_PLUMBING) and code.co_name == "__getattr__"):
            kind = _IGNORED
        elif file.endswith(_PLUMBING) or (file.startswith(_STANDARD_LIBRARY) and "-packages" not in file):
            kind = _WITHOUT_LINES
        else:
            unsafe = {(id(code), line) for line in resizes.lines_that_resize(code)}
            self._resizes.update(unsafe)
            kind = _RESIZING if unsafe else _WITH_LINES
        return remember(self._codes, code, (kind, self._place(code), watcher))

    def _watch(self, frame: FrameType) -> int | None:
        watcher = self._code(frame.f_code)[2]
        layer = watcher(frame) if watcher else None
        return None if layer is None else self._place(frame.f_code, self._layers.of(layer))

    def _job_ends(self, _frame: FrameType) -> None:
        self.interrupt(JOB_ENDED)

    def _place(self, code: CodeType, layer: str = "") -> int:
        key = function_name(code), code.co_filename, code.co_firstlineno, layer
        return FIRST_PLACE - self.places.setdefault(key, len(self.places))

    def _measure_cost(self) -> None:
        code = _probe.__code__
        remember(self._codes, code, (_WITH_LINES, self._place(code), None))
        del self.entries[:]
        began = time_ns()
        for _ in range(_PROBE_CALLS):
            _probe()
        self.entry_cost_ns = 2 * (time_ns() - began) / max(len(self.entries), 2 * _PROBE_CALLS)
        del self.entries[:]


def _probe() -> None:
    pass


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
