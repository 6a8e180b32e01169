"""One process, known in a way that a reused PID cannot confuse."""

import time
from typing import NamedTuple

from opprofd.analysis.classify.rules import RoleHint
from opprofd.common.errors import NotFoundError
from opprofd.daemon.linux import procfs
from opprofd.daemon.linux.owner import owner_of
from opprofd.protos.v1.common_pb2 import ROLE_TRAINER, Process

LIST_REMEDY = "list the candidates with `opprofd ps`"


def no_such_process(pid: int) -> NotFoundError:
    return NotFoundError(f"there is no process {pid}", LIST_REMEDY)


class CpuReading(NamedTuple):
    monotonic_ns: int
    cpu_ns: int


class Target:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        stat = procfs.read_stat(pid)
        if stat is None:
            raise no_such_process(pid)
        self.start_ticks = stat.start_ticks
        # Replaced whole, never changed in place, as the job's shape becomes clear: other threads read it.
        self.process = Process(
            pid=pid, start_ticks=self.start_ticks, parent_pid=stat.parent_pid, role=ROLE_TRAINER
        )
        # Written by whoever reads its stacks, and read when roles are given out.
        self.role_hint = RoleHint.UNKNOWN
        # Written by the Python source: the training thread of a trainer, else the main thread.
        self.leading_tid = pid
        # All that is left of its last moments once its parent has reaped it.
        self.last_cpu_reading: CpuReading | None = None
        self._owner: int | None = None

    def stat(self) -> procfs.Stat | None:
        """None once the PID is free, or another's."""
        stat = procfs.read_stat(self.pid)
        return stat if stat is not None and stat.start_ticks == self.start_ticks else None

    def alive(self) -> bool:
        stat = self.stat()
        return stat is not None and not stat.ended

    def owner(self) -> int | None:
        """Whose it is now, or was when it was last asked. None if it was already ending the first time."""
        owner = owner_of(self.pid)
        if owner not in (None, self._owner) and self.stat() is not None:
            self._owner = owner
        return self._owner

    def status(self) -> procfs.Status:
        status = procfs.read_status(self.pid)
        if not status.state or not self.alive():
            raise NotFoundError(f"process {self.pid} has ended")
        return status

    def read_cpu(self) -> bool:
        """Notes its CPU time so far. False if that cannot be had, most likely because it has gone."""
        cpu_ns = procfs.process_cpu_ns(self.pid)
        if cpu_ns is None or (self.last_cpu_reading is not None and cpu_ns < self.last_cpu_reading.cpu_ns):
            return False
        self.last_cpu_reading = CpuReading(time.monotonic_ns(), cpu_ns)
        return True
