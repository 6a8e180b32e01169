"""One run of the py-spy program, which cannot outlive the daemon.

Its standard input is a pipe that only the daemon can write to, set up so that the kernel sends py-spy SIGKILL
when that end closes. Unlike PR_SET_PDEATHSIG this needs no code between fork and exec, which is not safe in a
threaded daemon. py-spy never stops the job, so it may be killed at any moment.
"""

import contextlib
import fcntl
import os
import select
import shutil
import signal
import sysconfig
import tempfile
import time
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from opprofd.common.errors import LimitError, NotFoundError, OpprofdError
from opprofd.common.units import SECOND
from opprofd.daemon.linux import procfs
from opprofd.daemon.linux.libc import LIBC
from opprofd.daemon.linux.time_slice import short_slice_for_children

_RESULT_DESCRIPTOR = 3
RESULT_PATH = procfs.path("self", f"fd/{_RESULT_DESCRIPTOR}")
MOST_RESULT_BYTES = 64 << 20
_HANDLER_TIMEOUT_S = 1.0
_MFD_CLOEXEC = 1
# Read at import: before Python 3.12, the first use of sysconfig fails if two threads make it at once.
_SCRIPT_FOLDERS = [sysconfig.get_path("scripts"), sysconfig.get_path("scripts", "posix_user")]


@cache
def find_program() -> str:
    """Among our own installation's scripts first: pipx and uv do not put a dependency's on PATH."""
    beside_packages = (folder / "bin" for folder in Path(__file__).parents[4:8])
    folders = [*_SCRIPT_FOLDERS, *beside_packages]
    found = shutil.which("py-spy", path=os.pathsep.join(map(str, folders))) or _installed_program()
    if found is None:
        raise NotFoundError("py-spy is not installed", "install it beside opprofd: pip install py-spy")
    return found


def _installed_program() -> str | None:
    from importlib import metadata  # slow to import, and seldom needed

    with contextlib.suppress(metadata.PackageNotFoundError):
        for file in metadata.files("py-spy") or ():
            if file.name == "py-spy" and os.access(path := str(file.locate()), os.X_OK):
                return path
    return shutil.which("py-spy")


class PySpy:
    """`output` gathers what it prints, and it may write a file to RESULT_PATH."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self.output = bytearray()
        self.cpu_ns = 0
        """Known once it has ended."""
        self.was_stopped = False
        self._pid: int | None = None
        try:
            with short_slice_for_children():
                self._spawn(find_program(), arguments)
        except OSError as error:
            remedy = "check the limits on processes and open files (ulimit -u, ulimit -n)"
            raise OpprofdError(f"py-spy could not be started: {error.strerror}", remedy) from None

    def _spawn(self, program: str, arguments: Sequence[str]) -> None:
        with contextlib.ExitStack() as kept, contextlib.ExitStack() as childs_ends:
            lifeline, held_end = os.pipe()
            childs_ends.callback(os.close, lifeline)
            kept.callback(os.close, held_end)
            self._printed, printing = os.pipe()
            childs_ends.callback(os.close, printing)
            kept.callback(os.close, self._printed)
            self._result = _nameless_file()
            kept.callback(os.close, self._result)
            places = ((lifeline, 0), (printing, 1), (printing, 2), (self._result, _RESULT_DESCRIPTOR))
            self._pid = os.posix_spawn(
                program,
                [program, *arguments],
                {},
                file_actions=[(os.POSIX_SPAWN_DUP2, ours, theirs) for ours, theirs in places],
                setpgroup=0,  # out of the reach of Ctrl-C, which would cost the last window
                setsigmask=(),
                setsigdef=(signal.SIGINT,),
            )
            _kill_on_close(lifeline, self._pid)
            self._descriptors = kept.pop_all()

    @property
    def ended(self) -> bool:
        return self._pid is None

    def wait(self, timeout_s: float, until: bytes | None = None) -> bool:
        """Reads what it prints until it ends, or has printed `until`. False if the time ran out first."""
        deadline = time.monotonic() + timeout_s
        poller = select.poll()
        poller.register(self._printed, select.POLLIN)
        while not self.ended and (until is None or until not in self.output):
            if not poller.poll(max(0.0, deadline - time.monotonic()) * 1000):
                return False
            chunk = os.read(self._printed, 1 << 16)
            self.output += chunk
            if not chunk or len(self.output) > MOST_RESULT_BYTES:
                self._reap()
        return True

    def interrupt(self) -> None:
        """Asks it to write its file and end, which it does at its next sample."""
        if self._pid is None:
            return
        deadline = time.monotonic() + _HANDLER_TIMEOUT_S
        while not self._handles_interrupt() and time.monotonic() < deadline:
            if self.wait(0.002):
                return
        with contextlib.suppress(ChildProcessError, ProcessLookupError):
            changes = os.WSTOPPED | os.WCONTINUED | os.WNOHANG
            self.was_stopped = os.waitid(os.P_PID, self._pid, changes) is not None
            os.kill(self._pid, signal.SIGINT)
            os.kill(self._pid, signal.SIGCONT)

    def cpu_so_far_ns(self) -> int:
        return self.cpu_ns if self._pid is None else procfs.process_cpu_ns(self._pid) or 0

    def result(self) -> bytes:
        size = os.fstat(self._result).st_size
        if size > MOST_RESULT_BYTES:
            raise LimitError("a window of Python stacks is too large to read", "lower --rate")
        return os.pread(self._result, size, 0)

    def result_age_ns(self) -> int:
        return max(0, time.time_ns() - os.fstat(self._result).st_mtime_ns)

    def close(self) -> None:
        self._reap()
        self._descriptors.close()

    def _handles_interrupt(self) -> bool:
        caught = procfs.read_status(self._pid).number("SigCgt", 16) if self._pid else None
        return caught is None or bool(caught >> (signal.SIGINT - 1) & 1)

    def _reap(self) -> None:
        if self._pid is None:
            return
        pid, self._pid = self._pid, None
        with contextlib.suppress(ChildProcessError, ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
            usage = os.wait4(pid, 0)[2]
            self.cpu_ns = round((usage.ru_utime + usage.ru_stime) * SECOND)


def _nameless_file() -> int:
    """In memory where that can be, so that a full disk costs no samples. conda's `os` has no memfd_create."""
    if hasattr(LIBC, "memfd_create") and (descriptor := LIBC.memfd_create(b"py-spy", _MFD_CLOEXEC)) >= 0:
        return int(descriptor)
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _kill_on_close(read_end: int, pid: int) -> None:
    with contextlib.suppress(OSError):  # where a sandbox lacks this, py-spy's own time limit ends it
        fcntl.fcntl(read_end, fcntl.F_SETOWN, pid)
        fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC)
