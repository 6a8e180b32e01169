"""Whether operators can be sampled, found out without stopping anything."""

import os

from opprofd.daemon.linux import procfs
from opprofd.daemon.sources.native import permissions
from opprofd.daemon.sources.native.perf.event import (
    SMALLEST_RING,
    EventConfig,
    NoRingError,
    Ring,
    may_sample_kernel,
)
from opprofd.daemon.sources.native.sampler import Problem
from opprofd.daemon.targets.target import Target
from opprofd.protos.v1.inspect_pb2 import (
    SOURCE_STATE_DEGRADED,
    SOURCE_STATE_OFF,
    SOURCE_STATE_OK,
    CheckItem,
    SourceState,
)


def check(target: Target | None) -> CheckItem:
    state, (detail, remedy) = _outlook(os.getpid() if target is None else target.pid)
    return CheckItem(name="native", state=state, detail=detail, remedy=remedy)


def _outlook(pid: int) -> tuple[SourceState.ValueType, Problem]:
    if problem := permissions.unsupported_machine():
        return SOURCE_STATE_OFF, problem
    if not _may_open(pid, "maps"):
        problem = (
            permissions.unreadable_process() if procfs.read_stat(pid) else Problem("the process has ended")
        )
        return SOURCE_STATE_OFF, problem
    try:
        with_kernel = may_sample_kernel(pid)
        Ring(pid, EventConfig(with_kernel=with_kernel), SMALLEST_RING).close()
    except (OSError, NoRingError) as error:
        no_perf = permissions.perf_refusal(error)
    else:
        kernel_note = "" if with_kernel else "; time in the kernel, but for page faults, is one row"
        return SOURCE_STATE_OK, Problem(f"operators by perf, without stopping the job{kernel_note}")
    # Opening its memory takes the same permission as ptrace.
    if permissions.is_traced(procfs.read_status(pid)) or not _may_open(pid, "mem"):
        refusal = permissions.ptrace_refusal(pid)
        return SOURCE_STATE_OFF, Problem(f"{no_perf.reason}, and {refusal.reason}", refusal.remedy)
    return SOURCE_STATE_DEGRADED, permissions.pausing(no_perf)


def _may_open(pid: int, name: str) -> bool:
    try:
        os.close(os.open(procfs.path(pid, name), os.O_RDONLY))
    except OSError:
        return False
    return True
