"""What this daemon may do, and to whose processes."""

import pwd
from dataclasses import dataclass

from opprofd.common.errors import DeniedError, UsageError
from opprofd.daemon.linux.cgroup import read_cgroups
from opprofd.daemon.linux.owner import owner_of
from opprofd.daemon.targets.permissions import read_credentials


def user_id(user: str) -> int:
    try:
        return int(user) if user.isdecimal() else pwd.getpwnam(user).pw_uid
    except (KeyError, ValueError):
        raise UsageError(
            f"there is no user {user!r}", "give a name that this host knows, or a numeric id"
        ) from None


def cgroup_path(path: str) -> str:
    if not path.startswith("/"):
        raise UsageError(
            f"the cgroup {path!r} does not begin with /",
            "give a path as /proc/PID/cgroup shows it on the host",
        )
    return path.rstrip("/")


def belongs_to(pid: int, uids: frozenset[int]) -> bool:
    """Real, effective and saved user must all be listed: a setuid program is not its caller's own."""
    theirs = read_credentials(pid).uids
    return bool(theirs) and theirs <= uids


def is_in_cgroup(pid: int, cgroups: tuple[str, ...]) -> bool:
    """In one of them or below it."""
    paths = [line.split(":", 2)[-1] + "/" for line in read_cgroups(pid).split("\n") if line]
    return any(path.startswith(cgroup + "/") for path in paths for cgroup in cgroups)


@dataclass(frozen=True)
class Policy:
    allow_trace: bool = False
    uids: frozenset[int] = frozenset()
    cgroups: tuple[str, ...] = ()
    max_attachments: int = 64
    max_processes: int = 1024
    user: int | None = None
    """Only for an attachment that a user made: its processes must be wholly that user's."""

    def covers(self, pid: int) -> bool:
        """Where both users and cgroups are given, a process must match both."""
        return (
            (not self.uids or belongs_to(pid, self.uids))
            and (not self.cgroups or is_in_cgroup(pid, self.cgroups))
            and (self.user is None or owner_of(pid) in (self.user, None))
        )

    def require_covered(self, pid: int) -> None:
        if not self.covers(pid):
            raise DeniedError(
                f"process {pid} is not among those that this daemon may profile",
                "see its --allow-user and --allow-cgroup",
            )

    def require_tracing(self) -> None:
        if not self.allow_trace:
            raise DeniedError(
                "this daemon does not trace", "start it with --allow-trace, or go without --trace"
            )


ANYONE = Policy()


def processes_of(user: int | None) -> Policy:
    return ANYONE if user is None else Policy(uids=frozenset([user]), user=user)
