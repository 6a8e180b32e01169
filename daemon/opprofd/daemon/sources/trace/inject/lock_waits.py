"""Telling from outside that a main thread is in one of Python's own waits, which it retries after EINTR."""

import platform

from opprofd.analysis.classify.matching import is_marked
from opprofd.analysis.classify.rules import Mark
from opprofd.common.errors import OpprofdError
from opprofd.daemon.sources.python.snapshot import take_snapshot
from opprofd.daemon.sources.python.thread_ids import ThreadIds
from opprofd.daemon.sources.trace.inject.injector.syscalls import Syscall, sleeping_in
from opprofd.daemon.sources.trace.inject.injector.waking import is_futex_wait
from opprofd.daemon.targets.target import Target

_SYS_EPOLL_WAIT, _SYS_EPOLL_PWAIT = 232, 281


def lock_wait(target: Target) -> Syscall | None:
    """The main thread's wait for other threads, in the `threading` module."""
    call = _sleeping_in(target)
    on_futex = call and is_futex_wait(call.number, call.arguments[1])
    return call if on_futex and _is_made_by(target, call, Mark.LOCK_ACQUIRE) else None


def selector_wait(target: Target) -> Syscall | None:
    """The main thread's wait in the `selectors` module, as asyncio's is."""
    call = _sleeping_in(target)
    on_epoll = call and call.number in (_SYS_EPOLL_WAIT, _SYS_EPOLL_PWAIT)
    return call if on_epoll and _is_made_by(target, call, Mark.SELECTOR) else None


def _is_made_by(target: Target, call: Syscall | None, mark: Mark) -> bool:
    """The thread must be in the same call before and after its Python stack is read."""
    try:
        threads = take_snapshot(target)
    except OpprofdError:
        return False
    ids = ThreadIds(target.pid).resolve([thread.key for thread in threads], [target.pid])
    stack = next((thread.stack for thread in threads if ids[thread.key].tid == target.pid), ())
    return is_marked(mark, *stack[-1:]) and _sleeping_in(target) == call


def _sleeping_in(target: Target) -> Syscall | None:
    try:
        return sleeping_in(target.pid) if platform.machine() == "x86_64" else None
    except OSError:
        return None
