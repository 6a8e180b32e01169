"""Following one thread's Python lines during a window, so that each operator can be tied to its line.

The frameworks cannot: Paddle records no stacks, and PyTorch's have only the line of each `def`. So a trace
function logs when each frame is entered and left and when each line begins, and the daemon joins the log
to the operators by time. Since it runs on the traced thread, it is also how a window is ended mid-step.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
import threading
import weakref
from functools import partial
from time import time_ns
from types import CodeType, FrameType
from typing import Any, Callable, Iterator

from .guard import guarded, uncompiled
from .patches import WRAPPER_FILE

# The log holds pairs of a time and one of these, a line number, or FIRST_PLACE minus an index into `places`.
RETURN = 0
LOST = -1
FIRST_PLACE = -2

MOST_ENTRIES = 1_000_000
JOB_ENDED = "the job ended"
_ENTRIES_FOR_A_BATCH = 10_000

_IGNORED, _WITH_LINES, _WITHOUT_LINES, _WATCHED = range(4)
_OURS = (os.path.dirname(__file__), WRAPPER_FILE)
_STANDARD_LIBRARY = (os.path.dirname(contextlib.__file__) + os.sep, "<frozen ")
# Much of a model's Python time goes here, and no operator is called.
_PLUMBING = ("torch/nn/modules/module.py", "paddle/nn/layer/layers.py")
_PROBE_CALLS = 100
# Until 3.11 the interpreter copies a frame's variables out before each trace call and back in afterwards,
# which undoes what a signal handler or another thread did to a nonlocal meanwhile. So the copy is renewed
# by a callback in C as the trace function's own variables are released, when no Python code can run any more.
_COPIES_LOCALS = sys.version_info < (3, 11)

Watcher = Callable[[FrameType], Any]


class LineLog:
    """`watcher_for(code)` may give a function to be called on entry to that code. If that function returns
    a layer, the frame is logged as that layer's. `end(reason)` is called when the window should end, and
    again and again until it has stopped this log.
    """

    def __init__(
        self,
        watcher_for: Callable[[CodeType], Watcher | None],
        end: Callable[[str], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        self.entries: list[int] = []
        self.places: list[tuple[CodeType, Any]] = []
        """A function's code, and the layer that it runs for or None."""
        self.entry_cost_ns = 0.0
        self._watcher_for = watcher_for
        self._end = guarded(end, on_error)
        self._classify = guarded(self._classify_code, on_error)
        self._watch = guarded(self._watch_frame, on_error)
        self._rest = guarded(self._begin_rest, on_error)
        self._codes: dict[int, tuple[int, int, CodeType, Watcher | None]] = {}
        self._layers: dict[int, int] = {}
        self._reason = "it reached the limit on events"
        self._limit = 2 * MOST_ENTRIES
        self._logging = False
        self._rest_from = sys.maxsize
        self._resting = False
        self._loader_depth = 0
        self._on_main_thread = threading.get_native_id() == os.getpid()
        self._traced_frame: FrameType | None = None
        self._on_call: Callable[[], Any] = lambda: None
        self._on_event: Any = None

    @property
    def following(self) -> bool:
        return self._on_call() is not None

    def interrupt(self, reason: str) -> None:
        """From any thread: has the traced thread end the window at its next Python call or line."""
        if self._limit >= 0:
            self._reason, self._limit = reason, -1

    def follow(self) -> None:
        """Takes hold of the calling thread, and logs nothing yet."""
        # Only the interpreter holds the function, so the reference dies when it lets go.
        on_call, self._on_event = self._trace_functions()
        self._on_call = weakref.ref(on_call)
        sys.settrace(on_call)
        for frame in _job_frames():
            frame.f_trace = self._on_event

    def begin(self) -> None:
        self._logging = True
        self._measure_cost()
        now = time_ns()
        for frame in reversed(list(_job_frames())):
            _, place, _, _ = self._codes.get(id(frame.f_code)) or self._classify_code(frame.f_code)
            frame.f_trace = self._on_event
            self.entries += (now, place, now, frame.f_lineno or frame.f_code.co_firstlineno)

    def enter_loader(self) -> None:
        """A loader may run any amount of Python for few operators, so only the start of a batch is logged.

        The rest of its operators go to the line that asked for the batch.
        """
        if self._logging:
            self._loader_depth = self._depth()
            self._rest_from = len(self.entries) + 2 * _ENTRIES_FOR_A_BATCH

    def leave_loader(self) -> None:
        self._rest_from = sys.maxsize
        if self._resting:
            self._resting, self._logging = False, True

    def _begin_rest(self) -> None:
        now = time_ns()
        self.entries += (now, RETURN) * (self._depth() - self._loader_depth)
        self._resting, self._logging = True, False

    def _depth(self) -> int:
        """How many frames the log has entered and not left."""
        return sum(frame.f_trace is self._on_event for frame in _job_frames())

    def stop(self) -> None:
        self.leave_loader()
        if self.following and sys.gettrace() is self._on_call():
            sys.settrace(None)
        elif self._logging:  # a debugger took over, or an exception made the interpreter drop us
            self.entries += (self.entries[-2], LOST)
        self._logging = False
        self._limit = sys.maxsize
        for frame in _job_frames():
            if frame.f_trace is self._on_event:
                frame.f_trace = None
                if _COPIES_LOCALS and frame is not self._traced_frame:
                    _drop_copy_of_locals(frame)

    def release(self) -> None:
        for held in (self.entries, self.places, self._codes, self._layers):
            held.clear()

    def _trace_functions(self) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """These two run for every call and line of the job, so they call no Python code on the usual path."""
        entries, codes = self.entries, self._codes
        log = entries.extend

        def on_call(frame: FrameType, _event: str, _argument: Any) -> Any:
            kind, place, _, _ = codes.get(id(frame.f_code)) or self._classify(frame.f_code) or (_IGNORED,) * 4
            follower = None
            if kind != _IGNORED:
                if kind == _WATCHED:
                    place = self._watch(frame) or place
                if len(entries) > self._limit:
                    overdue(frame, self._reason)
                elif self._logging and len(entries) > self._rest_from:
                    frame.f_trace = None  # a resumed generator's is still set
                    self._rest()
                elif self._logging:
                    log((time_ns(), place))
                    frame.f_trace_lines = kind == _WITH_LINES
                    follower = on_event
            if _COPIES_LOCALS and (frame.f_code.co_cellvars or frame.f_code.co_freevars):
                last = set()  # type: ignore[var-annotated]
                _then = weakref.ref(last, partial(getattr, frame, "f_locals"))
            return follower

        def on_event(frame: FrameType, event: str, _argument: Any) -> None:
            if len(entries) > self._limit:
                overdue(frame, self._reason)
            elif event == "line":
                if self._logging:
                    log((time_ns(), frame.f_lineno or frame.f_code.co_firstlineno))
                    if len(entries) > self._rest_from:
                        self._rest()
            elif event == "return":
                if self._logging:
                    log((time_ns(), RETURN))
                if frame.f_back is None:
                    overdue(frame, JOB_ENDED if self._on_main_thread else "the training thread ended")
            if _COPIES_LOCALS and (frame.f_code.co_cellvars or frame.f_code.co_freevars):
                last = set()  # type: ignore[var-annotated]
                _then = weakref.ref(last, partial(getattr, frame, "f_locals"))

        def overdue(frame: FrameType, reason: str) -> None:
            self.leave_loader()
            if self._logging:
                self._logging = False
                log((time_ns(), LOST))
            self._traced_frame = frame
            try:
                self._end(reason)
            finally:
                self._traced_frame = None

        uncompiled(overdue)
        return uncompiled(on_call), uncompiled(on_event)

    def _classify_code(self, code: CodeType) -> tuple[int, int, CodeType, Watcher | None]:
        file, watcher = code.co_filename, self._watcher_for(code)
        if code.co_name == "_shutdown" and file == threading.__file__:
            watcher = self._job_ends  # the last that a child of multiprocessing does before os._exit
        if watcher:
            kind = _WATCHED
        elif file.startswith(_OURS) or (file.endswith(_PLUMBING) and code.co_name == "__getattr__"):
            kind = _IGNORED
        elif file.endswith(_PLUMBING) or (file.startswith(_STANDARD_LIBRARY) and "-packages" not in file):
            kind = _WITHOUT_LINES
        else:
            kind = _WITH_LINES
        # Keyed by identity, since hashing code is slow; holding the code keeps the key its own.
        entry = self._codes[id(code)] = (kind, self._add_place(code, None), code, watcher)
        return entry

    def _watch_frame(self, frame: FrameType) -> int | None:
        watcher = self._codes[id(frame.f_code)][3]
        layer = watcher(frame) if watcher else None
        if layer is None:
            return None
        if id(layer) not in self._layers:
            self._layers[id(layer)] = self._add_place(frame.f_code, layer)
        return self._layers[id(layer)]

    def _job_ends(self, _frame: FrameType) -> None:
        self.interrupt(JOB_ENDED)

    def _add_place(self, code: CodeType, layer: Any) -> int:
        self.places.append((code, layer))
        return FIRST_PLACE - (len(self.places) - 1)

    def _measure_cost(self) -> None:
        code = _probe.__code__
        self._codes[id(code)] = (_WITH_LINES, self._add_place(code, None), code, None)
        began = time_ns()
        for _ in range(_PROBE_CALLS):
            _probe()
        self.entry_cost_ns = 2 * (time_ns() - began) / max(len(self.entries), 2 * _PROBE_CALLS)
        self.entries.clear()


def _probe() -> None:
    pass


def _job_frames() -> Iterator[FrameType]:
    """The calling thread's frames but ours, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_OURS):
            yield frame
        frame = frame.f_back


def _drop_copy_of_locals(frame: FrameType) -> None:
    """The copy would keep a step's tensors alive for as long as the training loop runs."""
    copy = frame.f_locals
    holders = 3  # the frame, `copy`, and getrefcount's argument: any more, and the job has kept locals()
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED and sys.getrefcount(copy) <= holders:
        copy.clear()
