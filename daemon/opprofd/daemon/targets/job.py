"""From the PIDs that a user gives to the Python processes to profile, as they come and go."""

import contextlib
import os
import time
from collections.abc import Callable, Collection, Iterable

from opprofd.analysis.classify.rules import RoleHint
from opprofd.analysis.window import present
from opprofd.common.errors import NotFoundError, OpprofdError, UsageError
from opprofd.daemon.linux import procfs
from opprofd.daemon.targets import permissions
from opprofd.daemon.targets.family import Family
from opprofd.daemon.targets.job_id import Basis, job_id, process_job_id
from opprofd.daemon.targets.member import Member
from opprofd.daemon.targets.roles import runs_parents_code
from opprofd.daemon.targets.target import LIST_REMEDY, Target
from opprofd.protos.v1.common_pb2 import ROLE_OTHER, ROLE_TRAINER

# A shell or a launcher that is this young has probably not started its Python yet.
_STARTING_NS = 2_000_000_000
_STARTING_POLL_S = 0.02
_SNAPSHOT_PERIOD_S = 2.0


class JobWatcher:
    def __init__(
        self,
        pids: Iterable[int],
        read_stacks: Callable[[Target], object],
        *,
        children: bool = True,
        ranks: Collection[int] = (),
        wait_for_python: bool = False,
        command: str = "attach",
        user: int | None = None,
    ) -> None:
        """Raises the cause if there is nothing to profile. A remedy repeats `command`.

        `read_stacks` sets a target's role hint from its stacks. With `user`, the job is that user's processes.
        """
        self._read_stacks = read_stacks
        self._roots = {root.pid: root for root in map(resolve, pids)}
        self._children = children
        self._user = user
        self._ranks = frozenset(ranks)
        self._family = Family(self._roots.values())
        self._given: set[Target] = set()
        self._unreported = True
        self._next_snapshot = 0.0
        self._family.update()
        if not wait_for_python:
            self._await_python()
            self._check_access(command)
            self._read_parents_stacks()
            self._check_ranks()

    def poll(self) -> list[Target]:
        """The processes not given before. Those that were are relabelled."""
        changed = self._family.update()
        if self._ranks and time.monotonic() >= self._next_snapshot:
            changed |= self._read_parents_stacks()
        if not (changed or self._unreported):
            return []
        self._unreported = False
        living = {member.target for member in self._family.living}
        new = [member.target for member in self._wanted() if member.target not in self._given]
        self._given = (self._given & living).union(new)
        return new

    def root_job_id(self, host: str) -> str:
        root = self._roots[min(self._roots)]
        return process_job_id(host, root.pid, root.start_ticks)

    def identify(self) -> tuple[Basis, str, str]:
        """The job's id, with what that rests on, and its user. A trainer tells, or else another process."""
        members = self._pythons() or self._living()
        member = next((m for m in members if m.target.process.role == ROLE_TRAINER), None)
        if member := member or next(iter(members), None):
            return *job_id(member.target.process, member.environment), member.labels.get("user", "")
        return Basis.PROCESS, "", ""

    def finished(self) -> bool:
        """Helpers such as a resource tracker may outlive the job, and do not keep it going."""
        living = [member for member in self._living() if self._children or self._is_root(member)]
        if any(self._is_root(member) and member.target.alive() for member in living):
            return False
        return not any(
            member.runtime is not None
            and not member.is_ours
            and member.target.process.role != ROLE_OTHER
            and member.target.alive()
            for member in living
        )

    def owners(self) -> set[int | None]:
        return {member.target.owner() for member in self._wanted()}

    def _living(self) -> list[Member]:
        living = self._family.living
        return living if self._user is None else [m for m in living if m.target.owner() == self._user]

    def _is_root(self, member: Member) -> bool:
        return self._roots.get(member.target.pid) is member.target

    def _pythons(self) -> list[Member]:
        return [
            member
            for member in self._living()
            if member.runtime is not None and not member.is_ours and (self._children or self._is_root(member))
        ]

    def _wanted(self) -> list[Member]:
        return [member for member in self._pythons() if not self._ranks or _rank(member) in self._ranks]

    def _await_python(self) -> None:
        for root in self._roots.values():
            while not any(_descends(member, root) for member in self._pythons()):
                stat = root.stat()
                if stat is None or stat.ended or stat.age_ns() > _STARTING_NS:
                    raise self._nothing_to_profile(root, stat)
                time.sleep(_STARTING_POLL_S)
                self._family.update()

    def _nothing_to_profile(self, root: Target, stat: procfs.Stat | None) -> OpprofdError:
        if stat is None or stat.ended:
            return NotFoundError(f"process {root.pid} has ended", LIST_REMEDY)
        below = [member for member in self._living() if _descends(member, root)]
        if any(member.is_ours and member.target is root for member in below):
            return NotFoundError(f"process {root.pid} is opprofd itself", LIST_REMEDY)
        subject = f"process {root.pid} ({stat.name}) is not Python"
        if any(member.runtime is not None and not member.is_ours for member in below):
            return NotFoundError(subject, "leave out --no-children to profile the Python processes under it")
        return NotFoundError(f"{subject}, and has no Python process under it", LIST_REMEDY)

    def _check_access(self, command: str) -> None:
        """Refuses only a job of which neither stacks nor operators can be had."""
        for root in self._roots.values():
            pids = [member.target.pid for member in self._pythons() if _descends(member, root)]
            if pids and not any(
                permissions.may_read_memory(pid) or permissions.may_use_perf(pid) for pid in pids
            ):
                raise permissions.denial(pids[0], command)

    def _read_parents_stacks(self) -> bool:
        """Tells `spawn`'s ranks from data workers, which look alike in /proc, by their parent's stacks."""
        self._next_snapshot = time.monotonic() + _SNAPSHOT_PERIOD_S
        parents = {
            member.parent.target
            for member in self._pythons()
            if runs_parents_code(member)
            and member.target.role_hint == RoleHint.UNKNOWN
            and _rank(member) is None
            and member.parent is not None
            and member.parent.has_framework
            and self._user in (None, member.parent.target.owner())
            and member.parent.target.role_hint < RoleHint.USES_MODEL
        }
        for parent in parents:
            with contextlib.suppress(OpprofdError):  # the source of Python stacks will give the cause
                self._read_stacks(parent)
        return bool(parents) and self._family.update()

    def _check_ranks(self) -> None:
        if not self._ranks or self._wanted():
            return
        wanted = ", ".join(map(str, sorted(self._ranks)))
        found = sorted({rank for rank in map(_rank, self._pythons()) if rank is not None})
        remedy = f"its ranks on this host are {', '.join(map(str, found))}" if found else "leave out --rank"
        raise NotFoundError(f"the job has no process of rank {wanted}", remedy)


def resolve(pid: int) -> Target:
    """The process that `pid` names, also if it is the id of one of its threads."""
    if pid <= 0:
        raise UsageError(f"{pid} is not a process id", LIST_REMEDY)
    stat = procfs.read_stat(pid)
    if stat is not None and stat.is_thread:
        pid = procfs.read_status(pid).number("Tgid") or pid
    elif stat is not None and stat.ended:
        raise NotFoundError(
            f"process {pid} has ended, and is a zombie until its parent collects it", LIST_REMEDY
        )
    elif stat is not None and stat.is_kernel_thread:
        raise NotFoundError(f"process {pid} ({stat.name}) is a kernel thread", LIST_REMEDY)
    if pid == os.getpid():
        raise NotFoundError(f"process {pid} is opprofd itself", LIST_REMEDY)
    return Target(pid)


def _rank(member: Member) -> int | None:
    return present(member.target.process, "rank")


def _descends(member: Member | None, root: Target) -> bool:
    while member is not None and member.target is not root:
        member = member.parent
    return member is not None
