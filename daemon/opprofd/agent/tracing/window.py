"""Opening and closing the one window that a process can have, and sending off what it recorded."""

from __future__ import annotations

import atexit
import os
import threading
import weakref
from functools import partial
from time import monotonic, monotonic_ns, sleep
from typing import Any, Callable, Sequence

from .frameworks.base import USERS_PROFILER, Framework, Options
from .hooks.guard import TracingError, explain, guarded, if_free, insist, raised_by_job
from .hooks.signals import with_handlers_deferred
from .lines.log import JOB_ENDED, LineLog
from .memory import SHORT, MemoryGuard
from .recorder import WindowRecorder

Emit = Callable[[dict, Sequence[int]], None]  # type: ignore[type-arg]

_GIVE_WAY_S = 2.0
_EXPORT_S = 30.0
_INTERRUPTED = TracingError("a signal handler of the job raised while a window was being opened or saved")

_in_process: weakref.WeakSet[TraceWindow] = weakref.WeakSet()
_thread_life = threading.local()


class TraceWindow:
    """Any thread may ask for it to end. It ends on its own thread, unless its framework does not mind.

    A signal handler of the job's may raise anywhere in here, so every way out leads to `_clean_up`.
    """

    def __init__(self, framework: Framework, options: Options, request: int, timed: bool, emit: Emit) -> None:
        self.framework = framework
        self.request = request
        self.timed = timed
        self.opened_ns = self.progress_ns = monotonic_ns()
        self.closed = self.closing = False
        self.keep = True
        self.recorder = WindowRecorder(framework, options, partial(self.end_soon, at_any_line=True))
        self._emit = emit
        self._memory = MemoryGuard()
        self.has_room = self._memory.has_room
        # A thread's locals go with it, even if it never returns to Python.
        self._thread_is_alive = weakref.ref(vars(_thread_life).setdefault("mark", set()))
        self._switching = threading.Lock()
        self._owes_answer = False
        self._at_exit = guarded(lambda: self.end_soon(JOB_ENDED), lambda _: None)

    def open(self, need_lines: bool = True) -> None:
        self._switch(self._open, need_lines)

    def start(self) -> None:
        self._switch(self.recorder.start)

    def close(self, partial_reason: str) -> None:
        if_free(self._switching, with_handlers_deferred, self._close, partial_reason)

    def wait(self, timeout_s: float) -> None:
        """By polling: a signal handler that raised inside a threading.Event would leave it locked."""
        deadline = monotonic() + timeout_s
        while not self.closed and monotonic() < deadline:
            sleep(0.002)

    @property
    def on_own_thread(self) -> bool:
        return self.framework.any_thread or threading.get_ident() == self.recorder.thread

    @property
    def orphaned(self) -> bool:
        return not self.framework.any_thread and self._thread_is_alive() is None

    @property
    def own_lines(self) -> LineLog | None:
        """The log, if it is that of the calling thread."""
        return self.recorder.lines if self.on_own_thread else None

    def end_soon(self, reason: str, at_any_line: bool = False) -> None:
        """Now, if that is safe here, or else at the first safe line of the window's thread."""
        if self.on_own_thread and self.framework.switchable(at_any_line):
            self.close(reason)
        elif self.recorder.lines:
            self.recorder.lines.interrupt(reason)

    def discard(self, reason: str) -> None:
        """Saving takes the job's time and memory."""
        self.keep = False
        self.end_soon(reason)

    def give_way(self, reason: str) -> None:
        self.end_soon(reason)
        if self.framework.any_thread or not self.on_own_thread:
            self.wait(_GIVE_WAY_S)
            self.end_soon(reason)  # it may have been starting
            if self.closing:
                self.wait(_EXPORT_S)
        if reason == USERS_PROFILER and not self.closed:
            self.keep = False  # exporting after theirs has run would crash the job

    def abandon(self) -> None:
        """In a forked child, or once its thread has gone."""
        self.keep = False
        self._emit = lambda *_: None
        if threading.get_ident() == self.recorder.thread and not self.recorder.profiler.gpu:
            self.close("")
        elif threading.get_ident() == self.recorder.thread and self.recorder.lines:
            self.recorder.lines.stop()
        self.closed = True

    def _switch(self, action: Callable[..., None], *args: Any) -> None:
        try:
            if_free(self._switching, action, *args)  # so that nothing closes it half way
        except BaseException:
            self.closing, self._owes_answer = True, False  # the caller tells of the error
            insist(self._clean_up)
            atexit.unregister(self._at_exit)
            raise

    def _open(self, need_lines: bool) -> None:
        if any(not other.closed for other in _in_process):
            raise TracingError("an earlier window is still open, because its thread is blocked")
        if need_lines and self.recorder.lines is None and not self.framework.any_thread:
            raise TracingError(
                "a debugger or a coverage tool is tracing the training thread", "run without it"
            )
        if not self.has_room():
            raise TracingError(SHORT, "tracing resumes when there is room; sampling needs none")
        _in_process.add(self)
        atexit.register(self._at_exit)
        self.recorder.prepare()
        self._emit({"type": "opened", "request": self.request}, ())
        self._owes_answer = True

    def _close(self, partial_reason: str) -> None:
        if self.closed:
            return
        try:
            again, self.closing = self.closing, True
            if not again:
                self.recorder.stop()
                if self.keep and self.recorder.started:
                    self._deliver(partial_reason)
                else:
                    self._emit({"type": "abandoned", "request": self.request, "reason": partial_reason}, ())
                self._owes_answer = False
        except Exception as error:
            if raised_by_job(error):
                raise
            self._emit(failure(self.request, error), ())
            self._owes_answer = False
        finally:
            insist(self._clean_up)
        if partial_reason != JOB_ENDED:  # atexit may be going through its list
            atexit.unregister(self._at_exit)

    def _clean_up(self) -> None:
        self.recorder.release()
        self._memory.close()
        if self._owes_answer:
            self._emit(failure(self.request, _INTERRUPTED), ())
        self.closed, self._owes_answer = True, False

    def _deliver(self, partial_reason: str) -> None:
        recorder, profiler = self.recorder, self.recorder.profiler
        descriptors = recorder.export(partial_reason) if profiler.records else ()
        message = {
            "type": "capture",
            "request": self.request,
            "timed": self.timed,
            "gpu": profiler.gpu,
            "caveat": profiler.caveat,
            "partial_reason": partial_reason,
            "duration_ns": recorder.end_unix_ns - recorder.start_unix_ns,
            "step_durations_ns": [duration for _, duration in recorder.steps],
            "stall_ns": recorder.stall_ns,
            "logging_ns": recorder.logging_cost_ns(),
        }
        self._emit(message, descriptors)


def failure(request: int, error: BaseException) -> dict[str, Any]:
    explained = explain(error) if isinstance(error, Exception) and not raised_by_job(error) else _INTERRUPTED
    return {"type": "failed", "request": request, "cause": explained.cause, "remedy": explained.remedy}


def _before_fork() -> None:
    """A child would go on profiling for as long as it lives, and could not safely stop CUPTI."""
    for window in list(_in_process):
        if not window.closed:
            window.give_way("the job forked")


def _after_fork() -> None:
    for window in list(_in_process):
        if not window.closed:
            window.abandon()


os.register_at_fork(
    before=guarded(_before_fork, lambda _: None), after_in_child=guarded(_after_fork, lambda _: None)
)
