"""Who is calling, and what of the node they may see."""

import enum
from contextvars import ContextVar
from typing import NamedTuple

from opprofd.common.errors import DeniedError, NotFoundError
from opprofd.daemon.linux.owner import owner_of, real_user
from opprofd.daemon.targets.labels import user_name
from opprofd.daemon.targets.target import no_such_process
from opprofd.protos.v1.common_pb2 import Process


class AccessRole(enum.IntEnum):
    READ = 1
    CONTROL = 2


class Caller(NamedTuple):
    role: AccessRole
    name: str
    """For the audit log. It never holds the token."""
    uid: int | None = None
    """The user to whose jobs the caller is confined. None is an operator, who sees them all."""

    def require(self, role: AccessRole) -> None:
        if self.role < role:
            raise DeniedError(
                "these credentials may only read", "use the control token or a control certificate"
            )

    def sees(self, owner_uid: int | None) -> bool:
        return self.uid is None or self.uid == owner_uid

    def sees_recorded(self, process: Process) -> bool:
        """For the process of a window. Release a14cc4c noted only the name of its real user."""
        if self.uid is None or process.HasField("owner_uid"):
            return self.sees(process.owner_uid)
        return process.labels.get("user") in (user_name(self.uid), str(self.uid))

    def sees_running(self, pid: int) -> bool:
        return self.uid is None or self.uid == owner_of(pid)

    def require_own(self, pid: int) -> None:
        """Another user's process gets the very answer that a free PID gets."""
        if self.sees_running(pid):
            return
        if real_user(pid) != self.uid:
            raise no_such_process(pid)
        if owner_of(pid) is None:
            raise NotFoundError(f"process {pid} has ended", no_such_process(pid).remedy)
        raise DeniedError(
            f"process {pid} is setuid, or is marked as not dumpable",
            "ask the daemon's operator to profile it",
        )


CALLER: ContextVar[Caller] = ContextVar("caller")
"""Of the RPC that is being served."""


def operator(name: str) -> Caller:
    """The daemon itself, acting for a rule or a trigger."""
    return Caller(AccessRole.CONTROL, name)
