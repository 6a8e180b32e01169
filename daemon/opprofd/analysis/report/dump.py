"""Dumps from any number of hosts as one document, in which threads of one job with the same stack share a group."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from msgspec import Struct

from opprofd.analysis.classify.phases import own_frames, phase_of
from opprofd.analysis.classify.user_code import user_frame
from opprofd.analysis.window import present, role_name
from opprofd.analysis.window.jobs import job_names, job_of
from opprofd.analysis.window.stacks import Frame, Stack, decode_stacks
from opprofd.common.errors import OpprofdError
from opprofd.protos.v1.inspect_pb2 import JobDump

_ROLE_ORDER = {"trainer": 0, "worker": 1, "launcher": 2}


class DumpedProcess(Struct):
    host: str
    pid: int
    rank: int | None
    role: str
    name: str
    error: str | None
    remedy: str | None
    job: str | None = None


class DumpedThread(Struct):
    host: str
    pid: int
    rank: int | None
    role: str
    tid: int | None
    name: str
    state: str | None
    holds_gil: bool


class StackGroup(Struct):
    threads: list[DumpedThread]
    frames: Stack
    """Without those that a forked process inherited."""
    user_frame: Frame | None
    phase: str
    job: str | None = None


class FailedNode(Struct):
    address: str
    error: str
    remedy: str | None


class Dump(Struct):
    processes: list[DumpedProcess]
    groups: list[StackGroup]
    """Job by job. Trainers first, and among them those that run the user's code."""
    failed_nodes: list[FailedNode]


def group_dumps(dumps: Iterable[JobDump], failures: Mapping[str, OpprofdError] | None = None) -> Dump:
    dumps, processes = list(dumps), []
    names = job_names({job_of(dumped) for dump in dumps for dumped in dump.processes})
    by_stack: dict[tuple[str | None, Stack], list[DumpedThread]] = defaultdict(list)
    for dump in dumps:
        stacks = dict(enumerate(map(own_frames, decode_stacks(dump.stack_table))))
        for dumped in dump.processes:
            process = dumped.process
            who = (dump.host, process.pid, present(process, "rank"), role_name(process.role))
            job = names[key] if (key := job_of(dumped)).id else None
            processes.append(
                DumpedProcess(*who, process.name, dumped.error or None, dumped.remedy or None, job)
            )
            for thread in dumped.threads:
                row = DumpedThread(
                    *who, thread.tid or None, thread.name, thread.state or None, thread.holds_gil
                )
                by_stack[job, stacks.get(thread.stack, ())].append(row)
    groups = [
        StackGroup(rows, stack, user_frame(stack), phase_of(stack), job)
        for (job, stack), rows in by_stack.items()
    ]
    failed = [
        FailedNode(address, error.cause, error.remedy or None) for address, error in (failures or {}).items()
    ]
    return Dump(processes, sorted(groups, key=_interest), failed)


def _interest(group: StackGroup) -> tuple[str, int, bool, bool, int]:
    return (
        group.job or "",
        min(_ROLE_ORDER.get(thread.role, len(_ROLE_ORDER)) for thread in group.threads),
        group.user_frame is None,
        not any(thread.tid == thread.pid for thread in group.threads),
        -len(group.threads),
    )
