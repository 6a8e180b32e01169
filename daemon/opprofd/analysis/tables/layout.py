"""From a report's rows to a table: choosing the columns, the order and the unit."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from opprofd.analysis.errors import UsageError
from opprofd.analysis.tables.model import Column, Kind, Table, Value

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


class Field(NamedTuple):
    name: str
    kind: Kind
    read: str | Callable[[Any], Value]
    """A function of the row, or a dotted path in it, which gives None if any step does."""
    sort: str = ""
    """The sort key that means this field. Where several share one, the first with values wins."""

    def of(self, row: Any) -> Value:
        if not isinstance(self.read, str):
            return self.read(row)
        for step in self.read.split("."):
            row = None if row is None else getattr(row, step)
        return row  # type: ignore[no-any-return]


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
    sort: str | None = None
    unit: str | None = None
    narrow: bool = False
    """Several tables that fit a terminal, in place of one wide one."""
    has_sorted: bool = False

    def table(self, title: str, rows: Sequence[Any], fields: Sequence[Field], note: str = "") -> Table:
        ordered = in_order(rows, fields, self.sort)
        self.has_sorted |= ordered is not None
        values = [tuple(self._value(field, row) for field in fields) for row in ordered or rows]
        return Table(title, [self._column(field) for field in fields], values, note)

    def _column(self, field: Field) -> Column:
        if field.kind != "time":
            return Column(field.name, field.kind)
        return Column(field.name, "time", self.unit or "ms", scaled=self.unit is None)

    def _value(self, field: Field, row: Any) -> Value:
        value = field.of(row)
        if field.kind == "time" and isinstance(value, int | float):
            return value * PER_MS[self.unit or "ms"]
        return value
