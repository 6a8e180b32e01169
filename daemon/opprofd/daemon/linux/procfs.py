"""The daemon's reader of /proc, where any file may vanish or be denied at any moment: both give an empty result.

psutil reads what it can. The rest is what it lacks, or what it reads too slowly for a path that runs many times
a second. A PID may be reused during any read: whoever must be sure asks `Target.alive` afterwards.
"""

import os
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import psutil

from opprofd.common.units import SECOND

T = TypeVar("T")
Pid = int | str
"""A number, "self" or "thread-self"."""

TICK_NS = SECOND // os.sysconf("SC_CLK_TCK")

_PF_EXITING = 0x4
_PF_FORKNOEXEC = 0x40
_PF_KTHREAD = 0x200000
_CPUCLOCK_SCHED = 2
_PROC_PID_INIT_INO = 0xEFFFFFFC
_CHUNK_BYTES = 1 << 16
_MOST_BYTES = 32 << 20


class Stat(NamedTuple):
    """The fields of /proc/PID/stat that we use. psutil lacks the flags, the signal and the start in ticks."""

    name: str
    state: str
    parent_pid: int
    flags: int
    minor_faults: int
    major_faults: int
    user_ticks: int
    system_ticks: int
    thread_count: int
    start_ticks: int
    exit_signal: int
    wait_status: int
    """Of a zombie, as waitpid(2) would give it."""

    @property
    def ended(self) -> bool:
        """A leader that has left its threads running looks like a zombie, but is not one."""
        return self.state in "ZX" and self.thread_count <= 1

    @property
    def is_leaving(self) -> bool:
        """It has begun to exit, and is not a zombie yet. Freeing much memory takes a while."""
        return bool(self.flags & _PF_EXITING) and self.state != "Z"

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


class Status:
    """/proc/PID/status, of a process or a thread. A field is parsed when it is asked for."""

    def __init__(self, text: bytes) -> None:
        self._text = text

    def words(self, name: str) -> list[str]:
        """Empty if there is no such field.

        A field begins a line. psutil's `uids` does not ask that, so a process can fool it by its name.
        """
        return self._text.partition(f"\n{name}:".encode())[2].partition(b"\n")[0].decode().split()

    def numbers(self, name: str) -> list[int]:
        return [int(word) for word in self.words(name) if word.isdecimal()]

    def number(self, name: str, base: int = 10) -> int | None:
        return next((int(word, base) for word in self.words(name)), None)

    @property
    def state(self) -> str:
        return "".join(self.words("State")[:1])

    @property
    def own_pid(self) -> int:
        """As the process itself sees it, in its own PID namespace."""
        return (self.numbers("NSpid") or self.numbers("Pid") or [0])[-1]


def ask(pid: int, question: Callable[[psutil.Process], T]) -> T | None:
    try:
        return question(psutil.Process(pid))
    # The last three come from a kernel or a sandbox that lacks the file, or words it differently.
    except (psutil.Error, OSError, AttributeError, RuntimeError, ValueError):
        return None


def command_line(pid: int) -> list[str]:
    return ask(pid, psutil.Process.cmdline) or []


def environment(pid: int) -> dict[str, str]:
    return ask(pid, psutil.Process.environ) or {}


def path(pid: Pid, name: str = "") -> str:
    return f"/proc/{pid}/{name}"


def read(pid: Pid, name: str) -> bytes:
    return read_bytes(path(pid, name))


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


def read_link(pid: Pid, name: str) -> str:
    try:
        return os.readlink(path(pid, name))
    except OSError:
        return ""


def executable(pid: Pid) -> str:
    """psutil's `exe` would guess where it is denied, and look up a path of the job's on our file system."""
    return read_link(pid, "exe").removesuffix(" (deleted)")


def in_host_pid_namespace() -> bool:
    return read_link("self", "ns/pid") == f"pid:[{_PROC_PID_INIT_INO}]"


def cgroups(pid: int) -> str:
    return read_text(path(pid, "cgroup"))


def boot_id() -> str:
    """PIDs and start times mean nothing after a reboot."""
    return read("sys", "kernel/random/boot_id").decode().strip()


def kernel_setting(name: str) -> int | None:
    try:
        return int(read("sys", f"kernel/{name}"))
    except ValueError:
        return None


def latest_pid() -> int:
    last_word = read_bytes("/proc/loadavg").rpartition(b" ")[2].strip()
    return int(last_word) if last_word.isdigit() else 0


def read_maps(pid: int) -> bytes:
    """Unlike the rest, it raises OSError. psutil's `memory_maps` reads smaps, which takes 30 times as long."""
    with open(path(pid, "maps"), "rb") as maps:
        return maps.read()


def read_memory(pid: int, address: int, size: int) -> bytes:
    try:
        with open(path(pid, "mem"), "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, address)
    except (OSError, OverflowError):
        return b""


def read_status(pid: Pid, tid: int | None = None) -> Status:
    return Status(read(pid, "status" if tid is None else f"task/{tid}/status"))


def parse_stat(text: str) -> Stat | None:
    head, _, tail = text.rpartition(")")  # the name may hold anything, a parenthesis too
    fields = tail.split()
    try:
        # Numbered as in proc(5), where the state is field 3.
        numbers = [int(fields[number - 3]) for number in (4, 9, 10, 12, 14, 15, 20, 22, 38, 52)]
    except (IndexError, ValueError):
        return None
    return Stat(head.partition("(")[2], fields[0], *numbers)


def read_stat(pid: int, tid: int | None = None) -> Stat | None:
    return parse_stat(read_text(path(pid, "stat" if tid is None else f"task/{tid}/stat")))


def list_folder(pid: int, name: str) -> list[str]:
    try:
        return os.listdir(path(pid, name))
    except OSError:
        return []


def thread_ids(pid: int) -> list[int]:
    return list(map(int, list_folder(pid, "task")))


def thread_name(pid: int, tid: int) -> str:
    return read_text(path(pid, f"task/{tid}/comm")).removesuffix("\n")


def process_cpu_ns(pid: int) -> int | None:
    """The CPU time of all its threads, ended ones too. One system call, which needs no permission."""
    try:
        return time.clock_gettime_ns(~pid << 3 | _CPUCLOCK_SCHED)  # as clock_getcpuclockid(3) makes it
    except OSError:
        return None
