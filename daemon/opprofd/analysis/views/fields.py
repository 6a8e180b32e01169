"""A column and how to read it from a row, and the columns that many tables have."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from operator import attrgetter
from typing import Any, Literal, NamedTuple, TypeVar

from opprofd.analysis.views.model import ColumnKind, Value
from opprofd.common.units import ratio

_Row = TypeVar("_Row")
Reader = str | Callable[[Any], Value]
"""A function of the row, or a dotted path in it, which gives None if any step does."""
Combine = Literal["key", "label", "sum", "min", "max", "last", "mean", "share", "per_step"]
"""How the page joins the tables of several ranks or times into one.

Rows are the same if their keys are. A `label` is that of the largest, and `per_step` is the row's share of the step.
"""


class Field(NamedTuple):
    name: str
    kind: ColumnKind
    read: Reader
    sort: str = ""
    """The sort key that means this field. Where several share one, the first with values wins."""
    group: str = ""
    additive: bool = False
    decimals: int | None = None
    combine: Combine | None = None
    """Where its kind and its sort key do not tell."""
    weight: Reader | None = None
    """Of a `share`, the amount that it stands for. Of a `mean`, what it is the mean over, unless that is time."""

    def of(self, row: Any) -> Value:
        return reader(self.read)(row)

    @property
    def combining(self) -> Combine:
        if self.combine:
            return self.combine
        if self.kind in ("text", "frame", "line", "stack", "id"):
            return "key"
        if self.sort.endswith(("min", "max")):
            return "min" if self.sort.endswith("min") else "max"
        return "mean" if self.weight or self.kind in ("share", "number") else "sum"

    def within(self, part: str, group: str = "") -> "Field":
        """The same field of a part of the row, which may be missing."""

        def inside(read: Reader) -> Reader:
            of = reader(read)
            return lambda row: (inner := getattr(row, part)) and of(inner)

        return self._replace(read=inside(self.read), group=group, weight=self.weight and inside(self.weight))


def reader(read: Reader) -> Callable[[Any], Value]:
    return _path_reader(read) if isinstance(read, str) else read


@cache
def _path_reader(path: str) -> Callable[[Any], Value]:
    return partial(_follow, path.split(".")) if "." in path else attrgetter(path)


def _follow(steps: list[str], row: Any) -> Value:
    for step in steps:
        row = None if row is None else getattr(row, step)
    return row  # type: ignore[no-any-return]


NAME = Field("name", "text", "name", "name")
CALLS = Field("calls", "count", "calls", "calls")
SELF = Field("self", "time", "self_ms", "self", additive=True)
SHARE = Field("share", "share", "share", additive=True, combine="share", weight="wall_ms")
SELF_SHARE = SHARE._replace(weight="self_ms")
TOTAL = Field("total", "time", "total_ms", "total")
AVG = Field("avg", "time", lambda row: ratio(row.total_ms, row.calls), "avg", weight="calls")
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
