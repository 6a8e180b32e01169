"""Reading /proc, where any file may vanish or be denied at any moment: both give an empty result."""

import os
import time
from typing import NamedTuple

from opprofd.analysis.units import SECOND

TICK_NS = SECOND // os.sysconf("SC_CLK_TCK")
PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
DELETED = " (deleted)"

_PF_FORKNOEXEC = 0x40
_PF_KTHREAD = 0x200000
_CPUCLOCK_SCHED = 2
_CHUNK_BYTES = 1 << 16
_MOST_BYTES = 32 << 20


class Stat(NamedTuple):
    """The fields of /proc/PID/stat that we use."""

    name: str
    state: str
    parent_pid: int
    flags: int
    major_faults: int
    user_ticks: int
    system_ticks: int
    thread_count: int
    start_ticks: int
    rss_pages: int
    exit_signal: int
    wait_status: int
    """Of a zombie, as waitpid(2) would give it."""

    @property
    def ended(self) -> bool:
        """A leader that has left its threads running looks like a zombie, but is not one."""
        return self.state in "ZX" and self.thread_count <= 1

    @property
    def is_thread(self) -> bool:
        return self.exit_signal == -1

    @property
    def is_kernel_thread(self) -> bool:
        return bool(self.flags & _PF_KTHREAD)

    @property
    def forked(self) -> bool:
        """It still runs its parent's program."""
        return bool(self.flags & _PF_FORKNOEXEC)

    def age_ns(self) -> int:
        return time.clock_gettime_ns(time.CLOCK_BOOTTIME) - self.start_ticks * TICK_NS


def read_bytes(path: str) -> bytes:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return b""
    try:
        data = bytearray()
        while len(data) < _MOST_BYTES and (chunk := os.read(descriptor, _CHUNK_BYTES)):
            data += chunk
        return bytes(data)
    except OSError:
        return b""
    finally:
        os.close(descriptor)


def read_text(path: str) -> str:
    return os.fsdecode(read_bytes(path))


def read_int(path: str) -> int | None:
    try:
        return int(read_bytes(path))
    except ValueError:
        return None


def read_link(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""


def read_fields(path: str) -> dict[str, str]:
    """A file of `name: value` lines, such as status or io."""
    lines = (line.partition(":") for line in read_text(path).split("\n"))
    return {name: value.strip() for name, _, value in lines if name}


def parse_stat(text: str) -> Stat | None:
    head, _, tail = text.rpartition(")")  # the name may hold anything, a parenthesis too
    fields = tail.split()
    try:
        # Numbered as in proc(5), where the state is field 3.
        numbers = [int(fields[number - 3]) for number in (4, 9, 12, 14, 15, 20, 22, 24, 38, 52)]
    except (IndexError, ValueError):
        return None
    return Stat(head.partition("(")[2], fields[0], *numbers)


def read_stat(pid: int, tid: int | None = None) -> Stat | None:
    return parse_stat(read_text(f"/proc/{pid}/stat" if tid is None else f"/proc/{pid}/task/{tid}/stat"))


def numbered_entries(folder: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(folder) if name.isdigit()]
    except OSError:
        return []


def thread_ids(pid: int) -> list[int]:
    return numbered_entries(f"/proc/{pid}/task")


def thread_name(pid: int, tid: int) -> str:
    return read_text(f"/proc/{pid}/task/{tid}/comm").removesuffix("\n")


def process_cpu_ns(pid: int) -> int | None:
    """The CPU time of all its threads, ended ones too. One system call, which needs no permission."""
    try:
        return time.clock_gettime_ns(~pid << 3 | _CPUCLOCK_SCHED)  # as clock_getcpuclockid(3) makes it
    except OSError:
        return None
