"""Which threads of a process use the CPU, found at a bounded cost however many there are."""

import contextlib
import os
import time
from collections.abc import Collection, Sequence
from functools import cache
from typing import ClassVar, NamedTuple

_CPUCLOCK_SCHED = 2
_STATE, _UTIME, _STIME = 0, 11, 12  # fields of stat, counted from the one after the name
_NS_PER_CLOCK_TICK = 1_000_000_000 // os.sysconf("SC_CLK_TCK")
_MOST_KEPT_FILES = 256
_ALLOWANCE_PER_PERIOD_NS = 30_000
_LARGEST_ALLOWANCE_NS = 10_000_000


@cache
def has_schedstat(path: str = "/proc/thread-self/schedstat") -> bool:
    """Where the kernel's accounting of delays is switched off, the file is there and says `0 0 0`."""
    time.thread_time_ns()  # brings our own figure up to date
    try:
        with open(path, "rb") as file:
            return any(map(int, file.read().split()))
    except OSError:
        return False


class ThreadChanges(NamedTuple):
    busy: Sequence[int] = ()
    gone: Sequence[int] = ()
    new: Sequence[int] = ()


class _Allowance:
    """CPU time that accrues with the sampling rate."""

    def __init__(self) -> None:
        self._left_ns = _LARGEST_ALLOWANCE_NS
        self._updated_ns = time.monotonic_ns()

    def available(self, period_ns: int) -> bool:
        now_ns = time.monotonic_ns()
        earned_ns = (now_ns - self._updated_ns) * _ALLOWANCE_PER_PERIOD_NS // period_ns
        self._left_ns, self._updated_ns = min(self._left_ns + earned_ns, _LARGEST_ALLOWANCE_NS), now_ns
        return self._left_ns > 0

    def pay_since(self, thread_time_ns: int) -> None:
        self._left_ns -= time.thread_time_ns() - thread_time_ns


class Threads:
    """Holds the process's /proc folder open, so a later process with the same PID is never seen."""

    _kept_files: ClassVar[int] = 0

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._folder = os.open(f"/proc/{pid}/task", os.O_RDONLY | os.O_DIRECTORY)
        self._last_cpu_ns: dict[int, int | None] = {}
        self._process_cpu_ns: int | None = None
        self._kept: dict[str, int] = {}
        self._listing, self._reading = _Allowance(), _Allowance()

    def scan(self, watched: Collection[int], period_ns: int) -> ThreadChanges:
        """The threads outside `watched` that are new or have run, and those in it that have ended."""
        process_cpu_ns = self.process_cpu_ns()
        is_idle = process_cpu_ns is not None and process_cpu_ns == self._process_cpu_ns
        if is_idle or not self._listing.available(period_ns):
            return ThreadChanges()
        began_ns = time.thread_time_ns()
        try:
            tids = set(map(int, os.listdir(self._folder)))
        except OSError:
            tids = set()
        new = [tid for tid in tids if tid not in self._last_cpu_ns] if self._last_cpu_ns else []
        if new or len(tids) != len(self._last_cpu_ns):
            self._last_cpu_ns = {tid: self._last_cpu_ns.get(tid) for tid in tids}
        self._listing.pay_since(began_ns)
        busy = [tid for tid in new if tid not in watched]
        if self._reading.available(period_ns):
            began_ns, self._process_cpu_ns = time.thread_time_ns(), process_cpu_ns
            busy += [tid for tid in tids.difference(watched) if self._has_run(tid) and tid not in new]
            self._reading.pay_since(began_ns)
        return ThreadChanges(busy, [tid for tid in watched if tid not in tids], new)

    def process_cpu_ns(self) -> int | None:
        """Of all its threads, those that have ended too."""
        try:
            return time.clock_gettime_ns(~self.pid << 3 | _CPUCLOCK_SCHED)  # as clock_getcpuclockid makes it
        except OSError:
            return None

    def cpu_ns(self, tid: int) -> int | None:
        if has_schedstat():
            fields = self._read(f"{tid}/schedstat").split()
            return int(fields[0]) if fields else None
        fields = self._stat(tid)
        return (int(fields[_UTIME]) + int(fields[_STIME])) * _NS_PER_CLOCK_TICK if fields else None

    def is_running(self, tid: int) -> bool:
        fields = self._stat(tid)
        return bool(fields) and fields[_STATE] == b"R"

    def keep_open(self, tid: int) -> None:
        """Makes a thread cheaper to ask about, until `let_go`."""
        for name in (f"{tid}/schedstat", f"{tid}/stat"):
            if Threads._kept_files < _MOST_KEPT_FILES and name not in self._kept:
                with contextlib.suppress(OSError):
                    self._kept[name] = os.open(name, os.O_RDONLY, dir_fd=self._folder)
                    Threads._kept_files += 1

    def let_go(self, tid: int) -> None:
        self._close_kept(f"{tid}/schedstat", f"{tid}/stat")

    def close(self) -> None:
        self._close_kept(*self._kept)
        os.close(self._folder)

    def _close_kept(self, *names: str) -> None:
        for name in self._kept.keys() & names:
            os.close(self._kept.pop(name))
            Threads._kept_files -= 1

    def _has_run(self, tid: int) -> bool:
        before, self._last_cpu_ns[tid] = self._last_cpu_ns[tid], self.cpu_ns(tid)
        return self.is_running(tid) if before is None else before != self._last_cpu_ns[tid]

    def _stat(self, tid: int) -> list[bytes]:
        return self._read(f"{tid}/stat").rpartition(b")")[2].split(maxsplit=_STIME + 1)

    def _read(self, name: str) -> bytes:
        try:
            if name in self._kept:
                return os.pread(self._kept[name], 1024, 0)
            fd = os.open(name, os.O_RDONLY, dir_fd=self._folder)
            try:
                return os.read(fd, 1024)
            finally:
                os.close(fd)
        except OSError:
            return b""
