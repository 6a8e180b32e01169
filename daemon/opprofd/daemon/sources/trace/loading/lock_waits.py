"""Telling from outside that a main thread only waits for other threads, in the `threading` module."""

import platform

from opprofd.analysis.errors import OpprofdError
from opprofd.analysis.stacks import Stack
from opprofd.daemon.sources.python_stacks.snapshot import take_snapshot
from opprofd.daemon.sources.python_stacks.thread_ids import ThreadIds
from opprofd.daemon.sources.trace.loading.injector.waking import FutexWait, is_futex_wait
from opprofd.daemon.targets.target import Target

# All that these block in is a lock's `acquire` or a thread handle's `join`.
_WAITS = ("wait", "join", "_wait_for_tstate_lock", "_shutdown")


def lock_wait(target: Target) -> FutexWait | None:
    """The main thread's wait, if it was in the same one before and after its Python stack was read."""
    wait = _futex_wait(target) if platform.machine() == "x86_64" else None
    if wait is None:
        return None
    try:
        threads = take_snapshot(target)
    except OpprofdError:
        return None
    ids = ThreadIds(target.pid).resolve([thread.key for thread in threads], [target.pid])
    mains = [thread for thread in threads if ids[thread.key].tid == target.pid]
    in_threading = bool(mains) and _waits_in_threading(mains[0].stack)
    return wait if in_threading and _futex_wait(target) == wait else None


def _waits_in_threading(stack: Stack) -> bool:
    if not stack:
        return False
    return stack[-1].file.endswith("/threading.py") and stack[-1].function.rpartition(".")[2] in _WAITS


def _futex_wait(target: Target) -> FutexWait | None:
    try:
        with open(f"{target.proc}/syscall") as file:
            syscall, address, operation, *_, stack_pointer, _ = (int(word, 0) for word in file.read().split())
    except (OSError, ValueError):  # it is running, or not in a system call
        return None
    return FutexWait(address, stack_pointer) if is_futex_wait(syscall, operation) else None
