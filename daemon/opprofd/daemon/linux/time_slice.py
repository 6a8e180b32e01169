"""Making a sampler wake on time where the job fills the cores.

A sampler that waits for the job's thread to give up its core sees that thread mostly asleep. From Linux 6.12
any thread may ask for a short time slice, which gets it the core sooner but no more of it. Older kernels
ignore the request.
"""

import contextlib
import os
import platform
import struct
from collections.abc import Iterator

from opprofd.daemon.linux.libc import syscall

SLICE_NS = 200_000
_DEFAULT_SLICE = 0
_SYS_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}.get(platform.machine())
_SCHED_ATTR = struct.Struct("IIQiIQQQ")  # size, policy, flags, nice, priority, runtime, deadline, period
_THIS_THREAD = _NO_FLAGS = 0


@contextlib.contextmanager
def short_slice_for_children() -> Iterator[None]:
    """A process that this thread starts meanwhile inherits the short slice."""
    _set_slice(SLICE_NS)
    try:
        yield
    finally:
        _set_slice(_DEFAULT_SLICE)


def wake_promptly() -> None:
    """For a thread that does nothing but sample."""
    _set_slice(SLICE_NS)


def _set_slice(slice_ns: int) -> None:
    with contextlib.suppress(OSError):
        if _SYS_SCHED_SETATTR is None or os.sched_getscheduler(_THIS_THREAD) != os.SCHED_OTHER:
            return
        nice = os.getpriority(os.PRIO_PROCESS, _THIS_THREAD)
        attributes = _SCHED_ATTR.pack(_SCHED_ATTR.size, os.SCHED_OTHER, _NO_FLAGS, nice, 0, slice_ns, 0, 0)
        syscall(_SYS_SCHED_SETATTR, _THIS_THREAD, attributes, _NO_FLAGS)
