"""What works on this host or for one job, what does not, and the remedy."""

import os
from collections import Counter

from opprofd.analysis.window import role_name
from opprofd.analysis.window.wording import counted
from opprofd.common.errors import DeniedError, NotFoundError
from opprofd.daemon.sources import host, native, nvml, python, steps
from opprofd.daemon.sources.base import SourceHealth, as_expected_error, degraded, off, ok
from opprofd.daemon.sources.python.snapshot import take_snapshot
from opprofd.daemon.sources.trace import inject
from opprofd.daemon.targets import permissions
from opprofd.daemon.targets.job import JobWatcher
from opprofd.daemon.targets.permissions import Capability
from opprofd.daemon.targets.target import LIST_REMEDY, Target
from opprofd.protos.v1.common_pb2 import ROLE_TRAINER
from opprofd.protos.v1.inspect_pb2 import CheckItem

_SOURCES = {
    "python": python.check,
    "native": native.check,
    "host": host.check,
    "nvml": nvml.check,
    "steps": steps.check,
    "agent": inject.check,
}


def run_checks(pid: int | None, user: int | None = None) -> list[CheckItem]:
    """Of a job, the sources are checked on its first trainer."""
    if pid is None:
        chosen, items = None, [_check_host_access().check_item("access")]
    else:
        targets = _find_job(pid, user)
        chosen = next((target for target in targets if target.process.role == ROLE_TRAINER), targets[0])
        items = [
            _describe_job(chosen, targets).check_item("job"),
            _check_access(targets).check_item("access"),
        ]
    return items + [check_source(name, chosen) for name in _SOURCES]


def check_source(name: str, target: Target | None) -> CheckItem:
    """One source's failure must not hide what the others say."""
    try:
        return _SOURCES[name](target).check_item(name)
    except Exception as error:
        return off(*as_expected_error(error, f"checking the {name} source").args).check_item(name)


def _find_job(pid: int, user: int | None) -> list[Target]:
    try:
        targets = JobWatcher([pid], take_snapshot, user=user).poll()
    except DeniedError:  # that is a result to show, not a failure of the check
        targets = JobWatcher([pid], take_snapshot, wait_for_python=True, user=user).poll()
    if not targets:
        raise NotFoundError(f"process {pid} has ended", LIST_REMEDY)
    return targets


def _describe_job(chosen: Target, targets: list[Target]) -> SourceHealth:
    process = chosen.process
    roles = Counter(role_name(target.process.role) for target in targets)
    facts = (
        f"pid {process.pid}",
        process.name,
        f"Python {process.python_version}".strip(),
        f"{process.framework} {process.framework_version}".strip(),
    )
    shape = ", ".join(counted(count, role) for role, count in roles.items())
    return ok(f"{', '.join(filter(None, facts))} ({shape})")


def _check_access(targets: list[Target]) -> SourceHealth:
    denied = [target for target in targets if not permissions.may_read_memory(target.pid)]
    if not denied:
        return ok("opprofd may read the whole job")
    denial = permissions.denial(denied[0].pid)
    return (off if len(denied) == len(targets) else degraded)(*denial.args)


def _check_host_access() -> SourceHealth:
    ours, yama = permissions.own_credentials(), permissions.yama_scope()
    if ours.may_trace_any and yama < permissions.YAMA_NOBODY:
        if ours.has(Capability.DAC_OVERRIDE):
            return ok("opprofd may read every user's jobs")
        lost = (
            "trace them" if ours.may_read_any_file else "read their ranks and private files, nor trace them"
        )
        return degraded(
            f"opprofd may sample other users' jobs, but not {lost}",
            permissions.grant(Capability.DAC_OVERRIDE),
        )
    if not yama:
        whose = "root's own jobs only, as it lacks CAP_SYS_PTRACE" if os.geteuid() == 0 else "your own jobs"
        return ok(f"opprofd may read {whose}")
    denial = permissions.explain_denial("PID", ours, ours, yama, True, "attach")
    return (degraded if yama < permissions.YAMA_ADMIN_ONLY else off)(*denial.args)
