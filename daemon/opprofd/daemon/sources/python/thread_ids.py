"""From the ids by which py-spy knows a thread to the kernel's id as the daemon sees it."""

from collections.abc import Collection, Iterable
from functools import partial
from typing import NamedTuple

from opprofd.daemon.linux import procfs
from opprofd.daemon.sources.cpython.threads import KernelIds
from opprofd.daemon.sources.python.formats import ThreadKey

MAIN_THREAD = "MainThread"


class PythonThread(NamedTuple):
    tid: int
    """0 where unknown."""
    name: str


class ThreadIds:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._ids = KernelIds(pid)

    def resolve(self, keys: Iterable[ThreadKey], living: Collection[int]) -> dict[ThreadKey, PythonThread]:
        self._ids.update(living)
        threads = {}
        for key in keys:
            tid = self._tid(key)
            if not tid and key.name == MAIN_THREAD:
                tid = self._pid
            elif not tid and not self._ids.nested and 0 < key.native_id < 2**31:
                tid = key.native_id  # it has ended
            threads[key] = PythonThread(tid, key.name or self._name(tid))
        return threads

    def _tid(self, key: ThreadKey) -> int:
        if key.native_id:
            return self._ids.of_native_id(key.native_id)
        return self._ids.of_pthread(key.pthread, partial(procfs.read_memory, self._pid))

    def _name(self, tid: int) -> str:
        """For a thread that `threading` does not know."""
        return MAIN_THREAD if tid == self._pid else procfs.thread_name(self._pid, tid) or "(unnamed)"
