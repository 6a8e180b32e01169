"""The host's Python and GPU processes, from /proc alone: none of them is attached to."""

import contextlib

import psutil

from opprofd.common.errors import NotFoundError
from opprofd.common.text import storable
from opprofd.daemon.linux import procfs
from opprofd.daemon.sources.nvml import gpu_processes
from opprofd.daemon.targets import permissions
from opprofd.daemon.targets.family import Family
from opprofd.daemon.targets.member import Member
from opprofd.daemon.targets.target import Target
from opprofd.protos.v1.common_pb2 import ROLE_OTHER
from opprofd.protos.v1.inspect_pb2 import Candidate


def list_candidates() -> list[Candidate]:
    """Parents before their children."""
    targets = []
    for pid in psutil.pids():
        if (stat := procfs.read_stat(pid)) is not None and not stat.is_kernel_thread:
            with contextlib.suppress(NotFoundError):
                targets.append(Target(pid))
    family = Family(targets)
    family.update()
    gpus = gpu_processes()
    return [
        _candidate(member, gpus.get(member.target.pid, []))
        for member in family.living
        if not member.is_ours and (member.runtime is not None or member.target.pid in gpus)
    ]


def _candidate(member: Member, gpu_uuids: list[str]) -> Candidate:
    pid = member.target.pid
    candidate = Candidate(process=member.target.process, gpu_uuids=gpu_uuids)
    if member.runtime is None:
        candidate.process.role = ROLE_OTHER
        candidate.process.name = storable(member.command.name)
        candidate.process.labels.update(member.labels)
        candidate.reason = "it is not Python"
    elif permissions.may_read_memory(pid):
        candidate.attachable = True
    else:
        denial = permissions.denial(pid)
        candidate.reason, candidate.remedy = storable(denial.cause), storable(denial.remedy)
    return candidate
