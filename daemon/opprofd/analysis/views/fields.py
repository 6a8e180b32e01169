"""A column and how to read it from a row, and the columns that many tables have."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from opprofd.analysis.views.model import ColumnKind, Value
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
    decimals: int | None = None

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
