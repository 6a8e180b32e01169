"""From a report's rows to a table: choosing the columns, the order, the unit and how many rows."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

from opprofd.analysis.errors import UsageError
from opprofd.analysis.tables.model import Column, ColumnKind, Table, Value

_Row = TypeVar("_Row")

PER_MS = {"s": 1e-3, "ms": 1.0, "us": 1e3, "ns": 1e6}
SORT_KEYS = ("self", "total", "calls", "avg", "max", "min", "gpu", "gpu_avg", "gpu_max", "gpu_min", "name")
# Paddle's SortedKeys and its older words, and PyTorch's sort_by, once `sort_key` has trimmed them.
_SORT_SPELLINGS = {key.replace("_", ""): key for key in SORT_KEYS} | {
    "count": "calls",
    "selftotal": "self",
    "gputotal": "gpu",
    "selfgputotal": "gpu",
    "": "total",
}
_HIDDEN_IF_CONSTANT = ("host", "role", "kind")
_DROPPED_FIRST = ("dtypes", "module", "min", "max")
_NEVER_DROPPED = ("kernel", "name")

Medium = Literal["file", "terminal", "summary", "page"]
"""Where a table goes. A file gets every column. A terminal gets several narrow tables in place of a wide
one. The summary and the live screen get a last row that sums up what was cut."""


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


def sort_key(spelled: str | None) -> str | None:
    if spelled is None:
        return None
    letters = re.sub(r"[^a-z]", "", spelled.lower())
    word = re.sub("cuda|device", "gpu", re.sub("sortedkeys|cpu|time", "", letters))
    key = _SORT_SPELLINGS.get(re.sub("ave(rage)?|mean", "avg", word)) if letters else None
    if key is None:
        raise UsageError(f"--sort: {spelled!r} is not a sort key", f"choose from {', '.join(SORT_KEYS)}")
    return key


def unit_name(spelled: str | None) -> str | None:
    """None lets each time have the unit that suits it."""
    if spelled is None or spelled.lower() == "auto":
        return None
    unit = re.sub("[µμ]", "u", spelled.lower())
    if unit not in PER_MS:
        raise UsageError(f"--unit: {spelled!r} is not a unit", f"choose from {', '.join(PER_MS)}")
    return unit


def in_order(rows: Sequence[_Row], fields: Iterable[Field], key: str | None) -> list[_Row] | None:
    """Largest first and unknown last, or names from A to Z. None if no field has values for the key."""
    for field in fields:
        if field.sort == key and any(field.of(row) is not None for row in rows):
            read: Callable[[Any], Any] = field.of
            known = sorted((row for row in rows if read(row) is not None), key=read, reverse=key != "name")
            return known + [row for row in rows if read(row) is None]
    return None


@dataclass
class Layout:
    medium: Medium
    sort: str | None = None
    unit: str | None = None
    top: int | None = None
    has_sorted: bool = False

    def table(
        self,
        title: str,
        rows: Sequence[Any],
        fields: Sequence[Field],
        note: str = "",
        usual_rows: int | None = 30,
    ) -> Table:
        """`usual_rows` is how many a terminal shows if no number was asked for."""
        ordered = in_order(rows, fields, self.sort)
        self.has_sorted |= ordered is not None
        rows = ordered or rows
        top = self.top or (usual_rows if self.medium in ("terminal", "summary") else None)
        if self.medium == "summary" and top == len(rows) - 1:  # the last row takes no more room than a sum
            top = None
        shown, rest = rows[:top], rows[top or len(rows) :]
        cells = {field: [self._value(field, field.of(row)) for row in shown] for field in fields}
        if self.medium != "file":
            cells = {field: values for field, values in cells.items() if _is_informative(field, values, rows)}
        table = Table(
            title, list(map(self._column, cells)), list(zip(*cells.values(), strict=True)), len(rows), note
        )
        if self.medium == "terminal":
            table.optional_columns = self._optional([field for field in fields if field in cells], fields[:2])
        elif self.medium == "summary" and rest:
            table.rows.append((f"({len(rest)} more)", *(self._sum(field, rest) for field in list(cells)[1:])))
        return table

    def show_ms(self, ms: float) -> str:
        """A time as a cell would have it."""
        field = Field("", "time", "")
        return self._column(field).format(self._value(field, ms))

    def _column(self, field: Field) -> Column:
        unit = self.unit if self.unit and field.kind == "time" else ""
        return Column(field.name, field.kind, field.group, field.additive, unit, self.medium == "summary")

    def _value(self, field: Field, value: Any) -> Any:
        return value * PER_MS[self.unit or "ms"] if field.kind == "time" and value is not None else value

    def _sum(self, field: Field, rows: Sequence[Any]) -> Any:
        values: Iterable[Any] = map(field.of, rows)
        return self._value(field, sum(filter(None, values))) if field.additive else ""

    def _optional(self, shown: list[Field], leading: Sequence[Field]) -> list[str]:
        """Never the texts that name a row, nor the figures by which the rows are sorted."""
        first = [field for name in _DROPPED_FIRST for field in shown if field.name == name]
        texts = [field for field in shown if self._column(field).is_text][:0:-1]
        last = [
            field for field in texts if field not in (*leading, *first) and field.name not in _NEVER_DROPPED
        ]
        return [field.name for field in first + last if field.sort != self.sort]


def _is_informative(field: Field, shown: list[Value], rows: Sequence[Any]) -> bool:
    if field.name in _HIDDEN_IF_CONSTANT and len(set(map(field.of, rows))) == 1:
        return False
    return any(value is not None for value in shown)
