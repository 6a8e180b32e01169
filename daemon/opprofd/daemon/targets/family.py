"""The processes that descend from some given ones, kept up to date."""

import os
from collections.abc import Iterable

from opprofd.common.errors import NotFoundError
from opprofd.daemon.linux.new_processes import NewProcesses
from opprofd.daemon.targets.command_line import Program
from opprofd.daemon.targets.member import Member
from opprofd.daemon.targets.roles import label
from opprofd.daemon.targets.target import Target
from opprofd.protos.v1.common_pb2 import ROLE_TRAINER


class Family:
    """A member stays one when its parent ends and it is handed to init."""

    def __init__(self, roots: Iterable[Target]) -> None:
        self._roots = {root.pid: root for root in roots}
        self._new_processes = NewProcesses()
        self._living: dict[int, Member] = {}
        # Parents first. Ended trainers stay while their launcher lives, or the rest would change rank.
        self._members: list[Member] = []

    @property
    def living(self) -> list[Member]:
        return list(self._living.values())

    def update(self) -> bool:
        """Says whether anything has changed."""
        changed = [member.refresh() for member in self._living.values()]
        self._living = {pid: member for pid, member in self._living.items() if not member.ended}
        for pid, stat in self._new_processes.poll():
            changed.append(self._adopt(pid, stat.parent_pid, stat.start_ticks))
        for pid, root in list(self._roots.items()):  # /proc may be mounted so as not to list it
            changed.append(self._adopt(pid, 0, root.start_ticks))
        if any(changed):
            self._members = [member for member in self._members if _matters(member)]
            label(self._members)
        return any(changed)

    def _adopt(self, pid: int, parent_pid: int, start_ticks: int) -> bool:
        known, parent = self._living.get(pid), self._living.get(parent_pid)
        if pid == os.getpid() or (known is not None and known.target.start_ticks == start_ticks):
            self._roots.pop(pid, None)
            return False
        target = self._roots.pop(pid, None)
        if target is None:
            if parent is None or parent.command.kind == Program.OPPROFD_DAEMON or not parent.target.alive():
                return False
            try:
                target = Target(pid)
            except NotFoundError:
                return False
        if known is not None:
            known.ended = True
        member = Member(target, parent)
        member.refresh()
        if not member.ended:
            self._living[pid] = member
            self._members.append(member)
        return True


def _matters(member: Member) -> bool:
    if not member.ended:
        return True
    ranked = member.target.process.role == ROLE_TRAINER and member.target.process.HasField("rank")
    return ranked and member.parent is not None and not member.parent.ended
