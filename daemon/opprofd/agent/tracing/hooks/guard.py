"""Keeping our code from disturbing the job when it runs on the job's threads."""

from __future__ import annotations

import collections
import contextlib
import signal
import sys
import threading
import traceback
from functools import partial
from types import CodeType
from typing import Any, Callable

# The job's compiler must never take our functions for the model's. This is its switch, once it has one.
_set_eval_frame: Callable[[Any], Any] | None = None


class TracingError(Exception):
    """A window could not be traced."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy


def explain(error: Exception) -> TracingError:
    if isinstance(error, TracingError):
        return error
    # The text may quote the job's data, so only its first line leaves the job.
    text = str(error).partition("\n")[0][:200]
    return TracingError(f"tracing failed in the job: {type(error).__name__}: {text}")


def raised_by_job(error: BaseException) -> bool:
    """Whether one of the job's signal handlers raised it, in which case the job must get it."""
    if not isinstance(error, Exception):
        return True
    handlers = [signal.getsignal(number) for number in range(1, signal.NSIG)]
    handlers += [getattr(handler, "func", None) for handler in handlers]  # functools.partial
    handlers += [type(handler).__call__ for handler in handlers if callable(handler)]
    codes = {id(getattr(handler, "__code__", None)) for handler in handlers}
    return any(id(frame.f_code) in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def in_one_call(*steps: partial[Any]) -> None:
    """Calls native functions in turn, with no signal handler or other Python thread in between."""
    collections.deque(map(partial.__call__, steps), 0)


def if_free(lock: threading.Lock, action: Callable[..., None], *args: Any) -> None:
    """Runs `action` under `lock`, or not at all. A signal handler that raises cannot leave the lock held."""
    taken: list[bool] = []
    try:
        taken.extend(map(lock.acquire, [False]))  # one C call, so no handler runs before the answer is kept
        if taken[0]:
            action(*args)
    finally:
        if True in taken:
            lock.release()


def insist(action: Callable[[], None]) -> None:
    """Begins `action` again if the job's signal handler interrupts it, and then gives the job its exception."""
    try:
        action()
    except BaseException as error:
        if raised_by_job(error):
            insist(action)
        raise


def running_code() -> dict[int, list[CodeType]]:
    """Each thread's functions, innermost first. A frame that we held would keep its variables alive."""
    return {
        thread: [frame.f_code for frame, _ in traceback.walk_stack(top)]
        for thread, top in sys._current_frames().items()
    }


def guarded(function: Callable[..., Any], on_error: Callable[[Exception], None]) -> Callable[..., Any]:
    """`function`, made fit to be called by the job: it gives None in place of an error of ours."""

    def call(*args: Any) -> Any:
        switch = _set_eval_frame
        compiler = switch(None) if switch else None
        try:
            return function(*args)
        except Exception as error:
            try:
                if raised_by_job(error):
                    raise
                with contextlib.suppress(Exception):
                    on_error(error)
            except RecursionError:  # the job is close to the limit, and has left us no room
                pass
            return None
        finally:
            if switch:
                switch(compiler)

    return uncompiled(call)


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Tells torch.compile neither to compile `function` nor to inline it."""
    global _set_eval_frame
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    dynamo = getattr(sys.modules.get("torch._C"), "_dynamo", None)
    frames = getattr(dynamo, "eval_frame", None)
    if frames is None:
        return function
    if hasattr(frames, "set_code_exec_strategy"):
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)
    else:
        frames.skip_code(function.__code__)
    _set_eval_frame = frames.set_eval_frame
    return function
