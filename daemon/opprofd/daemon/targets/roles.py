"""Who trains, who loads data for whom, and who only launches. Pure: it reads what the members know."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from opprofd.analysis.classify.rules import RoleHint
from opprofd.common.text import storable
from opprofd.daemon.targets.command_line import Program
from opprofd.daemon.targets.labels import Ranks
from opprofd.daemon.targets.member import Member
from opprofd.daemon.targets.runtime import Runtime
from opprofd.protos.v1.common_pb2 import (
    ROLE_LAUNCHER,
    ROLE_OTHER,
    ROLE_TRAINER,
    ROLE_WORKER,
    Process,
    Role,
)

_LARGEST_RANK = 2**31 - 1


@dataclass
class _Place:
    member: Member
    parent: "_Place | None" = None
    """The Python process that asked for this one, looking through shells and fork servers."""
    children: list["_Place"] = field(default_factory=list)
    role: Role.ValueType = ROLE_OTHER
    ranks: Ranks = field(default_factory=Ranks)

    @property
    def role_hint(self) -> RoleHint:
        return self.member.target.role_hint

    @property
    def has_own_rank(self) -> bool:
        """As opposed to variables that it only inherited."""
        ranks = self.member.ranks
        return ranks.given and (self.parent is None or ranks != self.parent.member.ranks)

    @property
    def trains(self) -> bool:
        if self.role_hint == RoleHint.LOADS_DATA:
            return False
        return self.member.in_process_group or self.role_hint in (RoleHint.TRAINS, RoleHint.IS_SPAWNED_RANK)


def label(members: Iterable[Member]) -> None:
    """Renews `target.process` of every Python member. `members` has parents before their children."""
    places: dict[Member, _Place] = {}
    for member in members:
        if member.runtime is not None and not member.is_ours:
            place = places[member] = _Place(member, _parent_place(member, places))
            if place.parent is not None:
                place.parent.children.append(place)
    for place in places.values():
        place.role = _role(place)
    _give_ranks(list(places.values()))
    for place in places.values():
        if not place.member.ended and (process := _describe(place)) != place.member.target.process:
            place.member.target.process = process


def runs_parents_code(member: Member) -> bool:
    """Whether it was forked or started by multiprocessing, so that its command line says nothing of it."""
    return member.command.kind == Program.SPAWNED or member.forked


def _parent_place(member: Member, places: dict[Member, _Place]) -> _Place | None:
    ancestor = member.parent
    while ancestor is not None and (ancestor not in places or _is_fork_server(ancestor)):
        ancestor = ancestor.parent
    return None if ancestor is None else places[ancestor]


def _is_fork_server(member: Member) -> bool:
    return member.command.kind == Program.FORK_SERVER and not member.forked


def _is_launcher_program(member: Member) -> bool:
    """Unless it has been seen to run the training in its own process."""
    is_one = member.command.kind == Program.LAUNCHER and not member.forked
    return is_one and member.target.role_hint != RoleHint.TRAINS


def _is_helper(member: Member) -> bool:
    return member.command.kind == Program.HELPER or _is_fork_server(member)


def _role(place: _Place) -> Role.ValueType:
    member, parent = place.member, place.parent
    if _is_helper(member):
        return ROLE_OTHER
    if place.role_hint == RoleHint.LOADS_DATA:
        return ROLE_WORKER
    if place.trains and not _is_launcher_program(member):
        return ROLE_TRAINER
    if _launches(place):
        return ROLE_LAUNCHER
    if (
        parent is None
        or _is_launched(place, parent)
        or (parent.role == ROLE_LAUNCHER and not _has_ranks(parent))
    ):
        return ROLE_TRAINER
    return ROLE_WORKER if runs_parents_code(member) and parent.role != ROLE_OTHER else ROLE_OTHER


def _launches(place: _Place) -> bool:
    if place.role_hint == RoleHint.SPAWNS_RANKS or _is_launcher_program(place.member):
        return True
    if place.role_hint == RoleHint.USES_MODEL or _first_rank_of_children(place) is not None:
        return False
    return any(_is_launched(child, place) or _launches(child) for child in place.children)


def _has_ranks(launcher: _Place) -> bool:
    """Whether its trainers are the children that were given a rank, so that the rest are something else."""
    return any(child.has_own_rank for child in launcher.children)


def _is_launched(child: _Place, parent: _Place) -> bool:
    """Whether the child, and not only its parent, is there to train."""
    if _is_helper(child.member) or child.role_hint == RoleHint.LOADS_DATA:
        return False
    if child.trains or (child.has_own_rank and not parent.member.ranks.given):
        return True
    if runs_parents_code(child.member):
        return parent.role_hint == RoleHint.SPAWNS_RANKS
    if child.has_own_rank:
        return True
    if parent.trains or parent.role_hint == RoleHint.USES_MODEL:
        return False
    if parent.role_hint == RoleHint.WAITS_FOR_CHILDREN and _weight(child) >= _weight(parent):
        return True
    return _weight(child) > _weight(parent)


def _weight(place: _Place) -> int:
    """How much it has loaded of what training needs."""
    return 2 if place.member.has_framework else bool((place.member.runtime or Runtime()).framework)


def _first_rank_of_children(place: _Place) -> Ranks | None:
    """Lightning's first rank starts the others, as local ranks 1 and up of its own script."""
    ranked = [child.member for child in place.children if child.has_own_rank]
    if not ranked or min(member.ranks.local_rank or 0 for member in ranked) != 1:
        return None
    if any(member.command != place.member.command for member in ranked):
        return None
    return ranked[0].ranks._replace(rank=None, local_rank=0)


def _give_ranks(places: list[_Place]) -> None:
    started_together: dict[Member, list[_Place]] = defaultdict(list)
    for place in places:
        parent = place.parent
        if place.role != ROLE_TRAINER:
            continue
        if parent is not None and not place.has_own_rank and runs_parents_code(place.member):
            started_together[parent.member].append(place)
        else:
            place.ranks = _first_rank_of_children(place) or place.member.ranks
    for parent_member, group in started_together.items():
        _rank_by_start(parent_member, group)
    local_count = 1 + max((place.ranks.local_rank or 0 for place in places), default=0)
    for place in places:
        ranks = place.ranks
        if ranks.rank is None and ranks.local_rank is not None:
            place.ranks = ranks._replace(rank=(ranks.node_rank or 0) * local_count + ranks.local_rank)
        elif place.role == ROLE_WORKER:
            place.ranks = place.member.ranks if place.parent is None else place.parent.ranks


def _rank_by_start(parent: Member, group: list[_Place]) -> None:
    """`spawn` sets no variables, but starts its processes in the order of their ranks."""
    spawner = group[0].parent
    assert spawner is not None
    work_together = any(place.member.in_process_group for place in group)
    if spawner.role != ROLE_LAUNCHER or not (work_together or spawner.role_hint == RoleHint.SPAWNS_RANKS):
        return  # such as the separate runs of a sweep
    node_rank = parent.ranks.rank if parent.ranks.node_rank is None else parent.ranks.node_rank
    for local_rank, place in enumerate(group):
        place.ranks = Ranks(local_rank=local_rank, node_rank=node_rank)


def _name(place: _Place) -> str:
    if place.parent is not None and runs_parents_code(place.member):
        return _name(place.parent)
    return place.member.command.name


def _describe(place: _Place) -> Process:
    target, ranks = place.member.target, place.ranks
    runtime = place.member.runtime or Runtime()
    return Process(
        pid=target.pid,
        start_ticks=target.start_ticks,
        parent_pid=target.process.parent_pid,
        role=place.role,
        rank=None if ranks.rank is None else min(ranks.rank, _LARGEST_RANK),
        local_rank=ranks.local_rank,
        world_size=ranks.world_size,
        name=storable(_name(place)),
        framework=runtime.framework,
        framework_version=runtime.framework_version,
        python_version=runtime.python_version,
        labels={name: storable(value) for name, value in place.member.labels.items()},
    )
