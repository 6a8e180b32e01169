"""One process, known in a way that a reused PID cannot confuse."""

from pathlib import Path

from opprofd.analysis.errors import NotFoundError
from opprofd.protos.v1.common_pb2 import ROLE_TRAINER, Process


class Target:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.proc = Path(f"/proc/{pid}")
        stat = self._stat()
        if stat is None:
            raise NotFoundError(f"there is no process {pid}", "list the candidates with `opprofd ps`")
        self.start_ticks = int(stat[19])
        # Replaced whole, never changed in place, as the job's shape becomes clear: other threads read it.
        self.process = Process(
            pid=pid, start_ticks=self.start_ticks, parent_pid=int(stat[1]), role=ROLE_TRAINER
        )

    def alive(self) -> bool:
        stat = self._stat()
        return stat is not None and int(stat[19]) == self.start_ticks and stat[0] not in b"ZX"

    def _stat(self) -> list[bytes] | None:
        """The fields of /proc/PID/stat that follow the name, from the state on."""
        try:
            return (self.proc / "stat").read_bytes().rpartition(b")")[2].split() or None
        except OSError:
            return None
