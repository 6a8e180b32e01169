"""From the ids by which py-spy knows a thread to the kernel's id as the daemon sees it."""

import platform
import sys
from collections.abc import Collection, Iterable
from typing import NamedTuple

from opprofd.daemon.linux import procfs
from opprofd.daemon.sources.python.formats import ThreadKey

MAIN_THREAD = "MainThread"
# Before 3.11 Python keeps only the address of `struct pthread`. This is where glibc and musl put `tid` in it.
_TID_OFFSETS = {"x86_64": (0x2D0, 0x30), "aarch64": (0xD0, 0x20)}.get(platform.machine(), ())
_TID_BYTES = 4


class PythonThread(NamedTuple):
    tid: int
    """0 where unknown."""
    name: str


class ThreadIds:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._nested = _inner_id(pid, pid)[1]
        self._inner_ids: dict[int, int] = {}

    def resolve(self, keys: Iterable[ThreadKey], living: Collection[int]) -> dict[ThreadKey, PythonThread]:
        self._inner_ids = {
            tid: self._inner_ids.get(tid) or (_inner_id(self._pid, tid)[0] if self._nested else tid)
            for tid in living
        }
        outer_ids = {inner: outer for outer, inner in self._inner_ids.items()}
        threads = {}
        for key in keys:
            tid = outer_ids.get(key.native_id, 0) if key.native_id else self._read_tid(key.pthread, outer_ids)
            if not tid and key.name == MAIN_THREAD:
                tid = self._pid
            elif not tid and not self._nested and 0 < key.native_id < 2**31:
                tid = key.native_id  # it has ended
            threads[key] = PythonThread(tid, key.name or self._name(tid))
        return threads

    def _read_tid(self, pthread: int, outer_ids: dict[int, int]) -> int:
        words = (procfs.read_memory(self._pid, pthread + offset, _TID_BYTES) for offset in _TID_OFFSETS)
        tids = (int.from_bytes(word, sys.byteorder) for word in words)
        return next((outer_ids[tid] for tid in tids if tid in outer_ids), 0)

    def _name(self, tid: int) -> str:
        """For a thread that `threading` does not know."""
        return MAIN_THREAD if tid == self._pid else procfs.thread_name(self._pid, tid) or "(unnamed)"


def _inner_id(pid: int, tid: int) -> tuple[int, bool]:
    """The thread's id in its own PID namespace, and whether that is another than ours."""
    ids = procfs.read_status(pid, tid).numbers("NSpid") or [tid]
    return ids[-1], len(ids) > 1
