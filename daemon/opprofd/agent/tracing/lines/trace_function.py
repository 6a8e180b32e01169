"""A trace function that the interpreter calls from C.

One that `sys.settrace` installs goes through a trampoline, which copies each frame's variables into its
`locals()` and back. That changes a dictionary that the job may be using, keeps deleted variables alive, and
undoes what another thread did to a nonlocal meanwhile. One that `PyEval_SetTrace` installs touches no frame.

The C function is PySequence_DelSlice(object, low, high), whose arguments and results fit those of a
Py_tracefunc(object, frame, what, ...): it calls `object.__delitem__(slice(frame, what))`. Unlike a ctypes
callback, it lets the exception of a signal handler through to the job.
"""

from __future__ import annotations

import ctypes
import sys
from typing import Callable

from ..hooks.guard import uncompiled

# PyTrace_CALL, PyTrace_LINE and PyTrace_RETURN. `what` is a C int, so the rest of its register may be anything.
ON_CALL, ON_LINE, ON_RETURN = 0, 2, 3
WHAT_MASK = 7


class TraceFunction:
    """What `sys.gettrace()` gives. Its class has the handler as `__delitem__`, to spare a call."""

    def __init__(self, restored: Callable[[], None]) -> None:
        self._restored = restored

    def install(self) -> None:
        api = ctypes.pythonapi
        set_trace = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.py_object)(("PyEval_SetTrace", api))
        set_trace(api["PySequence_DelSlice"], self)

    @property
    def installed(self) -> bool:
        return sys.gettrace() is self

    def __call__(self, *_: object) -> None:
        """The job saved us and has put us back with `sys.settrace`, perhaps long after the window."""
        if self.installed:
            sys.settrace(None)
            self._restored()


def trace_function(handler: Callable[[slice], None], restored: Callable[[], None]) -> TraceFunction:
    uncompiled(TraceFunction.__call__)
    members = {"__delitem__": staticmethod(uncompiled(handler))}
    return type("TraceFunction", (TraceFunction,), members)(restored)  # type: ignore[no-any-return]
