"""Which way of taking snapshots works here, and for one that does not, why and the one remedy that applies."""

import errno
import os
import platform
import sys

from opprofd.daemon.linux import procfs
from opprofd.daemon.sources.base import SourceHealth, degraded, off, ok
from opprofd.daemon.sources.native.perf.event import (
    SMALLEST_RING,
    EventConfig,
    NoRingError,
    Ring,
    may_sample_kernel,
)
from opprofd.daemon.sources.native.ptrace.helper import is_helper
from opprofd.daemon.targets.permissions import Capability, ProcessCredentials, own_credentials, yama_scope
from opprofd.daemon.targets.target import Target

_STRICTEST_USABLE_PARANOIA = 2


def check(target: Target | None) -> SourceHealth:
    """It stops nothing."""
    pid = os.getpid() if target is None else target.pid
    if problem := unsupported_machine():
        return problem
    if not _may_open(pid, "maps"):
        return unreadable_process() if procfs.read_stat(pid) else off("the process has ended")
    try:
        with_kernel = may_sample_kernel(pid)
        Ring(pid, EventConfig(with_kernel=with_kernel), SMALLEST_RING).close()
    except (OSError, NoRingError) as error:
        no_perf = perf_refusal(error)
    else:
        kernel_note = "" if with_kernel else "; time in the kernel, but for page faults, is one row"
        return ok(f"operators by perf, without stopping the job{kernel_note}")
    # Opening its memory takes the same permission as ptrace.
    if is_traced(procfs.read_status(pid)) or not _may_open(pid, "mem"):
        no_ptrace = ptrace_refusal(pid)
        return off(f"{no_perf.reason}, and {no_ptrace.reason}", no_ptrace.remedy)
    return degraded(*pausing(no_perf))


def unsupported_machine() -> SourceHealth | None:
    if platform.machine() == "x86_64" and sys.maxsize > 2**32:
        return None
    return off(
        f"operators are sampled on x86-64 only, and this is {platform.machine()}", "use --trace for operators"
    )


def unreadable_process() -> SourceHealth:
    remedy = (
        "give opprofd CAP_SYS_PTRACE" if os.geteuid() == 0 else "run opprofd as the job's user, or as root"
    )
    return off("no permission to read the process", remedy)


def perf_refusal(error: Exception) -> SourceHealth:
    if not isinstance(error, OSError):
        return degraded("there is no lockable memory left for perf", "raise `ulimit -l`")
    if isinstance(error, PermissionError):
        paranoia = procfs.kernel_setting("perf_event_paranoid") or 0
        return explain_perf_denial(error.errno, paranoia, own_credentials())
    return degraded(f"perf is not available ({error.strerror})")


def explain_perf_denial(code: int | None, paranoia: int, ours: ProcessCredentials) -> SourceHealth:
    """Only Debian's and Ubuntu's kernels know a level above 2, and their test is for CAP_SYS_ADMIN alone."""
    is_admin = ours.has(Capability.SYS_ADMIN)
    if code == errno.EACCES and paranoia > _STRICTEST_USABLE_PARANOIA and not is_admin:
        other_way = "give opprofd CAP_SYS_ADMIN" if ours.uids == {0} else "run opprofd as root"
        return degraded(
            f"kernel.perf_event_paranoid is {paranoia}",
            f"set it to {_STRICTEST_USABLE_PARANOIA}, or {other_way}",
        )
    if is_admin or ours.has(Capability.PERFMON):
        return degraded("perf is not permitted", "allow perf_event_open in the seccomp or SELinux profile")
    return degraded("perf is not permitted", "allow perf_event_open; in a container, add CAP_PERFMON")


def ptrace_refusal(pid: int) -> SourceHealth:
    if is_traced(procfs.read_status(pid)):
        return degraded("a debugger or strace is tracing the job, so ptrace cannot", "detach it")
    if (scope := yama_scope()) and os.geteuid() != 0:
        return degraded(
            f"kernel.yama.ptrace_scope is {scope}, which forbids ptrace",
            "run opprofd as root, or start the job with `opprofd run -- COMMAND`",
        )
    if own_credentials().may_trace_any:
        return degraded("ptrace is not permitted", "allow it in the seccomp, AppArmor or SELinux profile")
    return degraded(
        "ptrace is not permitted", "give opprofd CAP_SYS_PTRACE, and allow the ptrace system call"
    )


def is_traced(status: procfs.Status) -> bool:
    """By anything but a helper of opprofd's, which lets go at once."""
    tracer = status.number("TracerPid")
    return bool(tracer and not is_helper(tracer))


def pausing(no_perf: SourceHealth) -> tuple[str, str]:
    return f"{no_perf.reason}, so each sample stops one thread briefly by ptrace", no_perf.remedy


def _may_open(pid: int, name: str) -> bool:
    try:
        os.close(os.open(procfs.path(pid, name), os.O_RDONLY))
    except OSError:
        return False
    return True
