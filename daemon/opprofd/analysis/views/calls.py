"""Traced calls, added up by what they have in common."""

from collections.abc import Callable, Hashable, Iterable
from functools import lru_cache
from operator import attrgetter
from typing import Any

from opprofd.analysis.report.traced import CallRow
from opprofd.analysis.views.fields import Field, reader
from opprofd.common.grouping import group_by

_CALLS, _SELF, _TOTAL, _MIN, _MAX = map(attrgetter, ("calls", "self_ms", "total_ms", "min_ms", "max_ms"))


class CallGroup:
    def __init__(self, key: Any, members: list[CallRow]) -> None:
        self.key, self.members = key, members
        self.calls = sum(map(_CALLS, members))
        self.self_ms, self.total_ms = sum(map(_SELF, members)), sum(map(_TOTAL, members))
        self.min_ms, self.max_ms = min(map(_MIN, members)), max(map(_MAX, members))
        on_gpu = [call.gpu_ms for call in members if call.gpu_ms is not None]
        self.gpu_ms = sum(on_gpu) if on_gpu else None


def call_groups(key_of: Callable[[CallRow], Hashable], calls: Iterable[CallRow]) -> list[CallGroup]:
    """The most self time first. Calls without a key are left out."""
    groups = (CallGroup(key, members) for key, members in group_by(calls, key_of).items() if key)
    return sorted(groups, key=lambda group: -group.self_ms)


def grouped(fields: tuple[Field, ...], calls: Iterable[CallRow]) -> tuple[list[CallGroup], list[Field]]:
    """The calls that agree in those fields, and the same fields as they are read from a group."""
    readers = [reader(field.read) for field in fields]
    groups = call_groups(lambda call: tuple([read(call) for read in readers]), calls)
    return groups, list(map(_from_key, fields, range(len(fields))))


@lru_cache(maxsize=64)
def _from_key(field: Field, place: int) -> Field:
    return field._replace(read=lambda group: group.key[place])
