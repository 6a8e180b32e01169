"""From a report's rows to a table: choosing the columns, the order, the unit and how many rows."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from opprofd.analysis.views.fields import Field, in_order
from opprofd.analysis.views.model import Column, Table, Value
from opprofd.analysis.window.stacks import Frame
from opprofd.analysis.window.wording import file_label
from opprofd.common.errors import UsageError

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
HIDDEN_IF_CONSTANT = ("host", "role", "kind")
_DROPPED_FIRST = ("dtypes", "module", "min", "max")
_NEVER_DROPPED = ("kernel", "name")

Medium = Literal["file", "terminal", "summary", "page"]
"""Where a table goes. A file gets every column. A terminal gets several narrow tables in place of a wide
one. The summary and the live screen get a last row that sums up what was cut."""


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
        identity: Callable[[Any], Hashable] | None = None,
    ) -> Table:
        """`usual_rows` is how many a terminal shows if no number was asked for.

        `identity` tells the page which rows are the same, where their key fields do not.
        """
        ordered = in_order(rows, fields, self.sort)
        self.has_sorted |= ordered is not None
        rows = ordered or rows
        top = usual_rows if self.top is None and self.medium in ("terminal", "summary") else self.top
        if self.medium == "summary" and top == len(rows) - 1:  # the last row takes no more room than a sum
            top = None
        cells = {field: [self._value(field, field.of(row)) for row in rows[:top]] for field in fields}
        shown = [
            field for field in fields if self.medium == "file" or _is_informative(field, cells[field], rows)
        ]
        values = list(zip(*(cells[field] for field in shown), strict=True))
        if self.medium == "summary" and (rest := rows[len(values) :]):
            values.append((f"({len(rest)} more)", *(self._sum(field, rest) for field in shown[1:])))
        optional = self._optional(shown, fields[:2]) if self.medium == "terminal" else []
        columns = [self._column(field, cells[field]) for field in shown]
        return Table(title, columns, values, len(rows), note, optional)

    def show_ms(self, ms: float) -> str:
        """A time as a cell would have it."""
        field = Field("", "time", "")
        return self._column(field).format(self._value(field, ms))

    def _column(self, field: Field, cells: Iterable[Value] = ()) -> Column:
        unit = self.unit if self.unit and field.kind == "time" else ""
        in_cells = self.medium == "summary"
        files = sorted({cell.file for cell in cells if isinstance(cell, Frame)})
        labels = tuple((file, label) for file in files if "/" in (label := file_label(file)))
        return Column(
            field.name, field.kind, field.group, field.additive, unit, in_cells, field.decimals, labels
        )

    def _value(self, field: Field, value: Any) -> Any:
        return value * PER_MS[self.unit or "ms"] if field.kind == "time" and value is not None else value

    def _sum(self, field: Field, rows: Sequence[Any]) -> Any:
        values: Iterable[Any] = map(field.of, rows)
        total = sum(filter(None, values)) if field.additive else 0
        return self._value(field, total) if total else ""

    def _optional(self, shown: list[Field], leading: Sequence[Field]) -> list[str]:
        """Never the texts that name a row, nor the figures by which the rows are sorted."""
        texts = [field.name for field in shown if self._column(field).is_text]
        kept = {*texts[:1], *(field.name for field in leading), *_NEVER_DROPPED}
        droppable = {field.name for field in shown if field.sort != self.sort} - kept
        return [name for name in dict.fromkeys([*_DROPPED_FIRST, *reversed(texts)]) if name in droppable]


def _is_informative(field: Field, shown: list[Value], rows: Sequence[Any]) -> bool:
    if field.name in HIDDEN_IF_CONSTANT and len(set(map(field.of, rows))) == 1:
        return False
    return any(value is not None for value in shown)
