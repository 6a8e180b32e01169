"""A column and how to read it from a row, the columns that many tables have, and rows that add up calls."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from opprofd.analysis.report.traced import CallRow
from opprofd.analysis.views.model import ColumnKind, Value
from opprofd.common.grouping import group_by
from opprofd.common.units import ratio

_Row = TypeVar("_Row")


class Field(NamedTuple):
    name: str
    kind: ColumnKind
    read: str | Callable[[Any], Value]
    """A function of the row, or a dotted path in it, which gives None if any step does."""
    sort: str = ""
    """The sort key that means this field. Where several share one, the first with values wins."""
    group: str = ""
    additive: bool = False

    def of(self, row: Any) -> Value:
        if not isinstance(self.read, str):
            return self.read(row)
        for step in self.read.split("."):
            row = None if row is None else getattr(row, step)
        return row  # type: ignore[no-any-return]

    def within(self, part: str, group: str = "") -> "Field":
        """The same field of a part of the row, which may be missing."""
        return self._replace(read=lambda row: (inner := getattr(row, part)) and self.of(inner), group=group)


NAME = Field("name", "text", "name", "name")
CALLS = Field("calls", "count", "calls", "calls")
SELF = Field("self", "time", "self_ms", "self", additive=True)
SHARE = Field("share", "share", "share", additive=True)
TOTAL = Field("total", "time", "total_ms", "total")
AVG = Field("avg", "time", lambda row: ratio(row.total_ms, row.calls), "avg")
MIN = Field("min", "time", "min_ms", "min")
MAX = Field("max", "time", "max_ms", "max")
GPU = Field("GPU", "time", "gpu_ms", "gpu")


def in_order(rows: Sequence[_Row], fields: Iterable[Field], key: str | None) -> list[_Row] | None:
    """Largest first and unknown last, or names from A to Z. None if no field has values for the key."""
    for field in fields:
        if field.sort == key and any(field.of(row) is not None for row in rows):
            read: Callable[[Any], Any] = field.of
            known = sorted((row for row in rows if read(row) is not None), key=read, reverse=key != "name")
            return known + [row for row in rows if read(row) is None]
    return None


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
