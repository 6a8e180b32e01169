"""Telling from outside that a main thread only waits for other threads, in the `threading` module."""

import platform

from opprofd.analysis.classify.matching import is_marked
from opprofd.analysis.classify.rules import Mark
from opprofd.analysis.errors import OpprofdError
from opprofd.daemon.sources.python_stacks.snapshot import take_snapshot
from opprofd.daemon.sources.python_stacks.thread_ids import ThreadIds
from opprofd.daemon.sources.trace.loading.injector.waking import FutexWait, is_futex_wait
from opprofd.daemon.targets.target import Target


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
    in_threading = bool(mains) and is_marked(Mark.LOCK_ACQUIRE, *mains[0].stack[-1:])
    return wait if in_threading and _futex_wait(target) == wait else None


def _futex_wait(target: Target) -> FutexWait | None:
    try:
        with open(f"{target.proc}/syscall") as file:
            syscall, address, operation, *_, stack_pointer, _ = (int(word, 0) for word in file.read().split())
    except (OSError, ValueError):  # it is running, or not in a system call
        return None
    return FutexWait(address, stack_pointer) if is_futex_wait(syscall, operation) else None
