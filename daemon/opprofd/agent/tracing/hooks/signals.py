"""Holding back the job's signal handlers while we switch a profiler.

They run wherever the main thread is. What one raises could be caught by the library code that we call: the
usual TimeoutError of an alarm is an OSError. A signal mask does not help, as another thread takes the signal.
"""

from __future__ import annotations

import contextlib
import ctypes
import signal
import sys
import threading
from functools import partial
from typing import Any, Callable

from .guard import in_one_call, insist

_SIGACTION_BYTES = 256  # more than any C library's struct sigaction
_signal = sys.modules["_signal"]


def with_handlers_deferred(action: Callable[..., None], *args: Any) -> None:
    """Ctrl-C's own handler is left alone, since nothing catches a KeyboardInterrupt."""
    on_main_thread = threading.get_ident() == threading.main_thread().ident
    found = {number: _signal.getsignal(number) for number in range(1, signal.NSIG) if on_main_thread}
    handlers = {
        number: one
        for number, one in found.items()
        if callable(one) and one is not signal.default_int_handler
    }
    arrived: list[int] = []

    def defer(number: int, _frame: Any) -> None:
        arrived.append(number)

    def restore() -> None:
        for number, handler in handlers.items():
            if _signal.getsignal(number) is defer:
                _set_handler(number, handler)

    try:
        for number in handlers:
            _set_handler(number, defer)
        action(*args)
    finally:
        with contextlib.ExitStack() as calls:  # each is called, whatever the others raise
            try:
                insist(restore)
            finally:
                for number in reversed(arrived):
                    calls.callback(lambda number: handlers[number](number, sys._getframe()), number)


def _set_handler(number: int, handler: Any) -> None:
    """Python's handler alone. The kernel's stays as it is, with its flags and any library's handler on top."""
    sigaction, kept = ctypes.pythonapi["sigaction"], ctypes.create_string_buffer(_SIGACTION_BYTES)
    in_one_call(
        partial(sigaction, number, None, kept),
        partial(_signal.signal, number, handler),
        partial(sigaction, number, kept, None),
    )
