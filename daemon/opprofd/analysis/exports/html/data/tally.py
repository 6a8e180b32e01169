"""A table of the views, in a form that the page can add to the same table of other ranks and times."""

import re
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from itertools import chain, repeat
from typing import Any, NamedTuple

from opprofd.analysis.views.fields import Field, reader
from opprofd.analysis.views.layout import HIDDEN_IF_CONSTANT, Layout
from opprofd.analysis.views.model import Table
from opprofd.analysis.window import OTHER
from opprofd.common.grouping import group_by

_NANOSECONDS = 6  # decimals of a millisecond
_ORDERING = ("self", "total", "gpu")
_JOINS: dict[str, Callable[..., Any]] = {"sum": sum, "share": sum, "mean": sum, "min": min, "max": max}

Key = tuple[Any, ...]
Vector = tuple[Any, ...]


class Source(Table, kw_only=True):
    """Its rows are still the report's own."""

    fields: Sequence[Field]
    identity: Callable[[Any], Hashable] | None
    place: int
    """Among the tables of its view, with the empty ones."""


class SourceLayout(Layout):
    """Leaves it to the page to choose columns and rows, once it has added them up."""

    _made = 0

    def table(
        self,
        title: str,
        rows: Sequence[Any],
        fields: Sequence[Field],
        note: str = "",
        usual_rows: int | None = None,
        identity: Callable[[Any], Hashable] | None = None,
    ) -> Table:
        self._made += 1
        return Source(
            title, [], list(rows), len(rows), note, fields=fields, identity=identity, place=self._made
        )


class Heading(NamedTuple):
    name: str
    kind: str
    group: str
    additive: bool
    decimals: int | None
    combine: str
    order: int | None
    """Rows are sorted by the columns that have the lowest."""
    hidden_if_constant: bool


class Shape(NamedTuple):
    id: str
    view: str
    place: int
    title: str
    note: str
    scope: str
    columns: tuple[Heading, ...]


class Tally(NamedTuple):
    shape: Shape
    keys: tuple[Key, ...]
    """Of each row: its key fields, and then whatever else tells it apart."""
    values: list[Vector | None]
    """Of each column that is no key. A share has its amounts, and a weighted mean its products."""
    weights: list[Vector | float | None]
    """Those of a weighted mean, and the whole of a share."""
    details: "list[Tally]"
    """One for each kind of table that rows open into. Its keys end with the key of the row."""


def tally_of(view: str, table: Table, most_rows: int, kept: int = 0) -> Tally:
    """Smaller rows are added up as "(other)", but stay apart by their first `kept` keys."""
    assert isinstance(table, Source)
    one = _tally(view, table, most_rows, kept)
    details = (
        _tally(view, detail, most_rows // 8, 0, key)
        for key, tables in zip(one.keys[:most_rows], table.details, strict=False)
        for detail in tables
        if isinstance(detail, Source)
    )
    return one._replace(details=list(map(_in_a_row, group_by(details, lambda one: one.shape).values())))


def _tally(view: str, table: Source, most_rows: int, kept: int, *parent: Key) -> Tally:
    rows, fields = table.rows, table.fields
    shape = _shape(view, table.place, table.name, table.title, table.note, table.scope, tuple(fields))
    combines = [column.combine for column in shape.columns]
    keyed = [field for field, combine in zip(fields, combines, strict=True) if combine == "key"]
    readers = [reader(field.read) for field in keyed] + ([table.identity] if table.identity else [])
    cells = [*(map(read, rows) for read in readers), *(repeat(key, len(rows)) for key in parent)]
    keys = list(zip(*cells, strict=True)) or [()] * len(rows)
    values, weights = map(list, zip(*map(_figures, fields, combines, repeat(rows)), strict=True))
    if len(rows) > most_rows + 1 and fields[0].kind != "id":
        texts = (place for place, field in enumerate(keyed) if place >= kept and field.kind == "text")
        named = next(texts, None)
        blank = [OTHER if place == named else None for place in range(kept, len(readers))]
        rest = group_by(range(most_rows, len(rows)), lambda row: (*keys[row][:kept], *blank, *parent))
        keys[most_rows:] = rest
        for field, *vectors in zip(fields, values, weights, strict=True):
            is_plain_mean = field.combining == "mean" and not field.weight
            join = None if is_plain_mean else _JOINS.get(field.combining)
            for vector in (vector for vector in vectors if isinstance(vector, list)):
                known = ([vector[row] for row in own if vector[row] is not None] for own in rest.values())
                vector[most_rows:] = [join(own) if join and own else None for own in known]
    return Tally(shape, tuple(keys), list(map(_rounded, values)), list(map(_rounded, weights)), [])


@lru_cache(maxsize=4)  # the tables that rows open into are many, small and alike
def _shape(
    view: str, place: int, name: str, title: str, note: str, scope: str, fields: tuple[Field, ...]
) -> Shape:
    slug = name or "-".join(re.findall(r"[a-z]+", title.lower().partition(",")[0]))
    columns = tuple(map(_heading, fields))
    return Shape(view if slug == view else f"{view}-{slug}", view, place, title, note, scope, columns)


def _figures(field: Field, combine: str, rows: Sequence[Any]) -> tuple[Any, Any]:
    if combine in ("key", "per_step"):
        return None, None
    values: list[Any] = list(map(reader(field.read), rows))
    if not field.weight:
        return values, None
    weigh = reader(field.weight)
    weights: list[Any] = [
        None if value is None else weigh(row) for row, value in zip(rows, values, strict=True)
    ]
    if combine == "share":
        share = sum(filter(None, values))
        return weights, sum(filter(None, weights)) / share if share else 0.0
    return [value and value * weight for value, weight in zip(values, weights, strict=True)], weights


def _rounded(figures: Any) -> Any:
    if not isinstance(figures, list):
        return figures
    return tuple([round(value, _NANOSECONDS) if type(value) is float else value for value in figures])


def _heading(field: Field) -> Heading:
    order = _ORDERING.index(field.sort) if field.sort in _ORDERING and field.combining == "sum" else None
    look = field.name, field.kind, field.group, field.additive, field.decimals
    return Heading(*look, field.combining, order, field.name in HIDDEN_IF_CONSTANT)


def _in_a_row(tallies: list[Tally]) -> Tally:
    """Of tables without shares."""

    def joined(vectors: Sequence[Any]) -> Any:
        return vectors[0] and tuple(chain.from_iterable(vectors))

    values = list(map(joined, zip(*(one.values for one in tallies), strict=True)))
    weights = list(map(joined, zip(*(one.weights for one in tallies), strict=True)))
    return Tally(tallies[0].shape, joined([one.keys for one in tallies]), values, weights, [])
