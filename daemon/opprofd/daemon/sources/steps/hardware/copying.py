"""The time that a thread loses because a watchpoint is armed.

Some processors, AMD's among them, then run `rep movs` and `rep stos` a byte at a time, whatever the address.
Those are what libc and the kernel copy and clear memory with. A breakpoint on an instruction has no such effect.
"""

import ctypes
import mmap
import re
import threading
import time
from collections.abc import Collection
from contextlib import closing, suppress
from functools import cache
from typing import NamedTuple

from opprofd.common.units import MS
from opprofd.daemon.linux import procfs
from opprofd.daemon.sources.cpython.memory import ProcessMemory
from opprofd.daemon.sources.native.perf.event import NoRingError
from opprofd.daemon.sources.steps.hardware.hits import timer, watchpoint

_SAMPLE_NS = 20 * MS
_REP_MOVS_OR_STOS = re.compile(rb"\xf3\x48?[\xa4\xa5\xaa\xab]")
_BYTES_MOVED = re.compile(rb"[rw]char: (\d+)")
_HUGE_PAGE_BYTES = 2 << 20
_TRIAL_BYTES, _TRIALS = 256 << 10, 5
_CLEARLY_SLOWER = 1.3
_NEVER_READ = ctypes.c_uint8()


@cache
def lost_ns_per_byte() -> float:
    """On this processor, by a trial on our own thread. It is 0 where a watchpoint makes no clear difference."""
    bare_ns = _clearing_ns()
    with closing(watchpoint(threading.get_native_id(), ctypes.addressof(_NEVER_READ))) as hits:
        hits.grant(1)
        armed_ns = _clearing_ns()
    bare_ns = min(bare_ns, _clearing_ns())
    return (armed_ns - bare_ns) / _TRIAL_BYTES if armed_ns > _CLEARLY_SLOWER * bare_ns else 0


def _clearing_ns() -> int:
    times = []
    for _ in range(_TRIALS):
        began_ns = time.thread_time_ns()
        with mmap.mmap(-1, _TRIAL_BYTES, mmap.MAP_PRIVATE | mmap.MAP_POPULATE):
            times.append(time.thread_time_ns() - began_ns)
    return min(times)


class Loss(NamedTuple):
    lost_ns: float
    cpu_ns: int
    """The time that the threads ran, the loss included."""


class _Thread:
    def __init__(self, pid: int, tid: int) -> None:
        self._pid, self._tid = pid, tid
        self._kernel = self._read_kernel()
        self.samples = timer(tid, _SAMPLE_NS)
        self.samples.grant(self.samples.capacity)

    def loss(self, memory: ProcessMemory) -> Loss:
        """Since the last call."""
        places = [address for address, _ in self.samples.take()]
        self.samples.grant(self.samples.capacity - self.samples.unread)
        copying = sum(bool(_REP_MOVS_OR_STOS.match(memory.read_some(address, 3))) for address in places)
        before, self._kernel = self._kernel, self._read_kernel()
        system_ns, most_bytes = (max(0, now - then) for now, then in zip(self._kernel, before, strict=True))
        # Few may sample the kernel. A page fault takes twice as long, and most other work there no longer.
        lost_ns = copying * _SAMPLE_NS + min(system_ns / 2, most_bytes * lost_ns_per_byte())
        return Loss(lost_ns, len(places) * _SAMPLE_NS + system_ns)

    def _read_kernel(self) -> tuple[int, int]:
        """The thread's time in the kernel, and the most bytes that the kernel can have cleared or copied for it."""
        if (stat := procfs.read_stat(self._pid, self._tid)) is None:
            return 0, 0
        moved = sum(map(int, _BYTES_MOVED.findall(procfs.read(self._pid, f"task/{self._tid}/io"))))
        return stat.system_ticks * procfs.TICK_NS, moved + stat.minor_faults * _HUGE_PAGE_BYTES


class CopyingLoss:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._threads: dict[int, _Thread] = {}

    def take(self, memory: ProcessMemory) -> Loss:
        """An estimate, for the time since the last call."""
        losses = []
        for thread in self._threads.values():
            with suppress(OSError):  # it has ended
                losses.append(thread.loss(memory))
        return Loss(sum(each.lost_ns for each in losses), sum(each.cpu_ns for each in losses))

    def follow(self, watched_tids: Collection[int]) -> None:
        for tid in self._threads.keys() - watched_tids:
            self._threads.pop(tid).samples.close()
        for tid in set(watched_tids) - self._threads.keys():
            with suppress(OSError, NoRingError):
                if lost_ns_per_byte():
                    self._threads[tid] = _Thread(self._pid, tid)
