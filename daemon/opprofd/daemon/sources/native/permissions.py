"""Why a way of taking snapshots does not work here, and the one remedy that applies."""

import errno
import os
import platform
import sys

from opprofd.daemon.linux import procfs
from opprofd.daemon.sources.native.ptrace.helper import is_helper
from opprofd.daemon.sources.native.sampler import Problem
from opprofd.daemon.targets.permissions import yama_scope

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


def perf_refusal(error: Exception) -> Problem:
    if not isinstance(error, OSError):
        return Problem("there is no lockable memory left for perf", "raise `ulimit -l`")
    paranoia = procfs.kernel_setting("perf_event_paranoid") or 0
    if error.errno == errno.EACCES and paranoia > _STRICTEST_USABLE_PARANOIA:
        return Problem(
            f"kernel.perf_event_paranoid is {paranoia}",
            f"set it to {_STRICTEST_USABLE_PARANOIA}, or give opprofd CAP_PERFMON",
        )
    if isinstance(error, PermissionError):
        return Problem("perf is not permitted", "allow perf_event_open; in a container, add CAP_PERFMON")
    return Problem(f"perf is not available ({error.strerror})")


def ptrace_refusal(pid: int) -> Problem:
    if is_traced(procfs.read_status(pid)):
        return Problem("a debugger or strace is tracing the job, so ptrace cannot", "detach it")
    if (scope := yama_scope()) and os.geteuid() != 0:
        return Problem(
            f"kernel.yama.ptrace_scope is {scope}, which forbids ptrace",
            "run opprofd as root, or start the job with `opprofd run`",
        )
    return Problem("ptrace is not permitted", "give opprofd CAP_SYS_PTRACE, and allow the ptrace system call")


def is_traced(status: procfs.Status) -> bool:
    """By anything but a helper of opprofd's, which lets go at once."""
    tracer = status.number("TracerPid")
    return bool(tracer and not is_helper(tracer))


def pausing(no_perf: Problem) -> Problem:
    return Problem(f"{no_perf.reason}, so each sample stops one thread briefly by ptrace", no_perf.remedy)
