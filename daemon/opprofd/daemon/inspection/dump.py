"""Every Python thread's stack in a job, as near to one moment as can be had without pausing it."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from opprofd.analysis.window.stacks import StackInterner
from opprofd.common.errors import OpprofdError
from opprofd.common.text import storable
from opprofd.daemon.linux import procfs
from opprofd.daemon.sources.base import now_ns
from opprofd.daemon.sources.python.formats import ThreadSnapshot
from opprofd.daemon.sources.python.snapshot import take_snapshot
from opprofd.daemon.sources.python.thread_ids import ThreadIds
from opprofd.daemon.targets.target import Target
from opprofd.protos.v1.inspect_pb2 import JobDump, ProcessDump

_PARALLEL_READS = 8
_STATES = {"R": "running", "S": "sleeping", "D": "disk sleep", "T": "stopped", "t": "stopped"}


def dump_processes(targets: Sequence[Target], host: str, user: int | None = None) -> JobDump:
    """A process that cannot be read is listed with the cause. With `user`, only that user's are listed."""
    dump = JobDump(host=host, unix_ns=now_ns())
    stacks = StackInterner(dump.stack_table)
    with ThreadPoolExecutor(_PARALLEL_READS, "dump") as pool:
        for target, (process, threads) in zip(targets, pool.map(_read, targets), strict=True):
            if user is not None and target.owner() != user:  # asked last, since it may have changed meanwhile
                continue
            for row, thread in zip(process.threads, threads, strict=True):
                row.stack = stacks.index(thread.stack)
            dump.processes.append(process)
    return dump


def _read(target: Target) -> tuple[ProcessDump, list[ThreadSnapshot]]:
    dumped = ProcessDump(process=target.process)
    try:
        snapshots = take_snapshot(target, command="dump")
    except OpprofdError as error:
        dumped.error, dumped.remedy = storable(error.cause), storable(error.remedy)
        return dumped, []
    keys = [snapshot.key for snapshot in snapshots]
    threads = ThreadIds(target.pid).resolve(keys, procfs.thread_ids(target.pid))
    snapshots.sort(key=lambda snapshot: (threads[snapshot.key].tid != target.pid, threads[snapshot.key]))
    for snapshot in snapshots:
        tid, name = threads[snapshot.key]
        stat = procfs.read_stat(target.pid, tid)
        state = _STATES.get(stat.state, "") if stat else ""
        dumped.threads.add(tid=tid, name=storable(name), state=state, holds_gil=snapshot.holds_gil)
    return dumped, snapshots
