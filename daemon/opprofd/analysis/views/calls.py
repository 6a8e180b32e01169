"""Traced calls, added up by what they have in common."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from opprofd.analysis.report.traced import CallRow
from opprofd.analysis.views.fields import Field
from opprofd.common.grouping import group_by


class CallGroup:
    def __init__(self, key: Any, members: list[CallRow]) -> None:
        self.key, self.members, self.first = key, members, members[0]
        self.calls = sum(call.calls for call in members)
        self.self_ms = sum(call.self_ms for call in members)
        self.total_ms = sum(call.total_ms for call in members)
        self.min_ms = min(call.min_ms for call in members)
        self.max_ms = max(call.max_ms for call in members)
        on_gpu = [call.gpu_ms for call in members if call.gpu_ms is not None]
        self.gpu_ms = sum(on_gpu) if on_gpu else None


def call_groups(key_of: Callable[[CallRow], Hashable], calls: Iterable[CallRow]) -> list[CallGroup]:
    """The most self time first. Calls without a key are left out."""
    groups = (CallGroup(key, members) for key, members in group_by(calls, key_of).items() if key)
    return sorted(groups, key=lambda group: -group.self_ms)


def grouped(fields: Sequence[Field], calls: Iterable[CallRow]) -> tuple[list[CallGroup], list[Field]]:
    """The calls that agree in those fields, and the same fields as they are read from a group."""
    groups = call_groups(lambda call: tuple(field.of(call) for field in fields), calls)
    return groups, [field.within("first") for field in fields]
