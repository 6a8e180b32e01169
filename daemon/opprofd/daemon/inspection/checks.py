"""What works on this host or for one job, what does not, and the remedy."""

import logging
import os
from collections import Counter
from collections.abc import Callable

from opprofd.analysis.window import role_name
from opprofd.analysis.window.wording import counted
from opprofd.common.errors import DeniedError, NotFoundError, OpprofdError
from opprofd.common.text import storable
from opprofd.daemon.sources import host, native, nvml, python, trace
from opprofd.daemon.sources.python.snapshot import take_snapshot
from opprofd.daemon.targets import permissions
from opprofd.daemon.targets.job import JobWatcher
from opprofd.daemon.targets.target import LIST_REMEDY, Target
from opprofd.protos.v1.common_pb2 import ROLE_TRAINER
from opprofd.protos.v1.inspect_pb2 import SOURCE_STATE_DEGRADED, SOURCE_STATE_OFF, SOURCE_STATE_OK, CheckItem

log = logging.getLogger(__name__)

_SOURCES: dict[str, Callable[[Target | None], CheckItem]] = {
    "python": python.check,
    "native": native.check,
    "host": host.check,
    "nvml": nvml.check,
    "trace": trace.check,
}


def run_checks(pid: int | None) -> list[CheckItem]:
    """Of a job, the sources are checked on its first trainer."""
    if pid is None:
        return [_check_host_access(), *(_check_source(name, None) for name in _SOURCES)]
    targets = _find_job(pid)
    chosen = next((target for target in targets if target.process.role == ROLE_TRAINER), targets[0])
    return [
        _describe_job(chosen, targets),
        _check_access(targets),
        *(_check_source(name, chosen) for name in _SOURCES),
    ]


def _find_job(pid: int) -> list[Target]:
    try:
        targets = JobWatcher([pid], take_snapshot).poll()
    except DeniedError:  # that is a result to show, not a failure of the check
        targets = JobWatcher([pid], take_snapshot, wait_for_python=True).poll()
    if not targets:
        raise NotFoundError(f"process {pid} has ended", LIST_REMEDY)
    return targets


def _describe_job(chosen: Target, targets: list[Target]) -> CheckItem:
    process = chosen.process
    roles = Counter(role_name(target.process.role) for target in targets)
    facts = (
        f"pid {process.pid}",
        process.name,
        f"Python {process.python_version}".strip(),
        f"{process.framework} {process.framework_version}".strip(),
    )
    shape = ", ".join(counted(count, role) for role, count in roles.items())
    return CheckItem(name="job", state=SOURCE_STATE_OK, detail=f"{', '.join(filter(None, facts))} ({shape})")


def _check_access(targets: list[Target]) -> CheckItem:
    denied = [target for target in targets if not permissions.may_read_memory(target.pid)]
    if not denied:
        return CheckItem(name="access", state=SOURCE_STATE_OK, detail="opprofd may read the whole job")
    denial = permissions.denial(denied[0].pid)
    state = SOURCE_STATE_OFF if len(denied) == len(targets) else SOURCE_STATE_DEGRADED
    return CheckItem(
        name="access", state=state, detail=storable(denial.cause), remedy=storable(denial.remedy)
    )


def _check_host_access() -> CheckItem:
    ours, yama = permissions.own_credentials(), permissions.yama_scope()
    if ours.may_trace_any and yama < permissions.YAMA_NOBODY:
        return CheckItem(name="access", state=SOURCE_STATE_OK, detail="opprofd may read every user's jobs")
    if not yama:
        whose = "root's own jobs only, as it lacks CAP_SYS_PTRACE" if os.geteuid() == 0 else "your own jobs"
        return CheckItem(name="access", state=SOURCE_STATE_OK, detail=f"opprofd may read {whose}")
    denial = permissions.explain_denial("PID", ours, ours, yama, True, "attach")
    state = SOURCE_STATE_DEGRADED if yama < permissions.YAMA_ADMIN_ONLY else SOURCE_STATE_OFF
    return CheckItem(name="access", state=state, detail=denial.cause, remedy=storable(denial.remedy))


def _check_source(name: str, target: Target | None) -> CheckItem:
    """One source's failure must not hide what the others say."""
    try:
        return _SOURCES[name](target)
    except OpprofdError as error:
        cause, remedy = error.cause, error.remedy
    except Exception as error:
        log.exception("checking the %s source failed", name)
        cause, remedy = f"internal error: {type(error).__name__}", "please report it with the log"
    return CheckItem(name=name, state=SOURCE_STATE_OFF, detail=storable(cause), remedy=storable(remedy))
