"""Why a way of taking snapshots does not work here, and the one remedy that applies."""

import errno
import os
import platform
import re
import sys
from pathlib import Path

from opprofd.daemon.sources.native.ptrace_helper import is_helper
from opprofd.daemon.sources.native.sampler import Problem

_STRICTEST_USABLE_PARANOIA = 2


def unsupported_machine() -> Problem | None:
    if platform.machine() == "x86_64" and sys.maxsize > 2**32:
        return None
    return Problem(
        f"operators are sampled on x86-64 only, and this is {platform.machine()}", "use --trace for operators"
    )


def unreadable_process() -> Problem:
    remedy = (
        "give opprofd CAP_SYS_PTRACE" if os.geteuid() == 0 else "run opprofd as the job's user, or as root"
    )
    return Problem("no permission to read the process", remedy)


def perf_barrier(error: Exception) -> Problem:
    if not isinstance(error, OSError):
        return Problem("there is no lockable memory left for perf", "raise `ulimit -l`")
    paranoia = _setting("perf_event_paranoid")
    if error.errno == errno.EACCES and paranoia > _STRICTEST_USABLE_PARANOIA:
        return Problem(
            f"kernel.perf_event_paranoid is {paranoia}",
            f"set it to {_STRICTEST_USABLE_PARANOIA}, or give opprofd CAP_PERFMON",
        )
    if isinstance(error, PermissionError):
        return Problem("perf is barred", "allow perf_event_open; in a container, add CAP_PERFMON")
    return Problem(f"perf is not available ({error.strerror})")


def ptrace_refusal(proc: Path) -> Problem:
    if is_traced(proc):
        return Problem("a debugger or strace is tracing the job, so ptrace cannot", "detach it")
    if (scope := _setting("yama/ptrace_scope")) and os.geteuid() != 0:
        return Problem(
            f"kernel.yama.ptrace_scope is {scope}, which bars ptrace",
            "run opprofd as root, or start the job with `opprofd run`",
        )
    return Problem("ptrace is barred", "give opprofd CAP_SYS_PTRACE, and allow the ptrace system call")


def is_traced(proc: Path) -> bool:
    """By anything but a helper of opprofd's, which lets go at once."""
    try:
        tracer = re.search(rb"^TracerPid:\s*([1-9]\d*)", (proc / "status").read_bytes(), re.MULTILINE)
    except OSError:
        return False
    return tracer is not None and not is_helper(int(tracer[1]))


def pausing(barrier: Problem) -> Problem:
    return Problem(f"{barrier.reason}, so each sample stops one thread briefly by ptrace", barrier.remedy)


def _setting(name: str) -> int:
    try:
        return int(Path("/proc/sys/kernel", name).read_text())
    except (OSError, ValueError):
        return 0
