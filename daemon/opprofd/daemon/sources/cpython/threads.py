"""From the ids by which Python knows a thread to the kernel's id as the daemon sees it."""

import platform
import sys
from collections.abc import Callable, Iterable

from opprofd.daemon.linux import procfs

# Python keeps the address of `struct pthread`. This is where glibc and musl put `tid` in it.
_TID_OFFSETS = {"x86_64": (0x2D0, 0x30), "aarch64": (0xD0, 0x20)}.get(platform.machine(), ())
_TID_BYTES = 4


class KernelIds:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self.nested = len(self._ids(pid)) > 1
        """The process has a PID namespace of its own."""
        self._outer_ids: dict[int, int] = {}

    def update(self, living: Iterable[int]) -> None:
        known = {outer: inner for inner, outer in self._outer_ids.items()}
        self._outer_ids = {
            known.get(tid) or (self._ids(tid)[-1] if self.nested else tid): tid for tid in living
        }

    def of_native_id(self, native_id: int) -> int:
        """0 if there is no such thread."""
        return self._outer_ids.get(native_id, 0)

    def of_pthread(self, pthread: int, read: Callable[[int, int], bytes]) -> int:
        ids = (int.from_bytes(read(pthread + offset, _TID_BYTES), sys.byteorder) for offset in _TID_OFFSETS)
        return next(filter(None, map(self.of_native_id, ids)), 0)

    def _ids(self, tid: int) -> list[int]:
        return procfs.read_status(self._pid, tid).numbers("NSpid") or [tid]
