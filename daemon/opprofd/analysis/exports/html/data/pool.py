"""Writing each text, key and column of figures once, however many parts have it."""

from typing import Any

import msgspec

from opprofd.analysis.exports.html.data.part import Part
from opprofd.analysis.exports.html.data.tally import Key, Shape, Tally
from opprofd.analysis.exports.weights import Owner
from opprofd.analysis.window.stacks import Frame
from opprofd.common.text import printable


class Pool:
    """Parts refer to its items by their places. So do a row's key to its cells, and a list of keys to those."""

    def __init__(self) -> None:
        self.items: list[Any] = []
        self.files: set[str] = set()
        self._places: dict[tuple[str, Any], int] = {}

    def part(self, part: Part) -> dict[str, Any]:
        stacks = [
            (one.measure, self._owner(one.owner), self._plain(one.node_steps), self._plain(one.microseconds))
            for one in part.stacks
        ]
        figures: dict[str, Any] = as_text(part.figures)
        return figures | {"tallies": list(map(self._tally, part.tallies)), "stacks": stacks}

    def _tally(self, tally: Tally) -> Any:
        values = [
            vector and (self._cells(vector) if _holds_text(column.kind) else self._plain(vector))
            for column, vector in zip(tally.shape.columns, tally.values, strict=True)
        ]
        weights = [[self._plain(weight)] if isinstance(weight, tuple) else weight for weight in tally.weights]
        details = list(map(self._tally, tally.details))
        return self._shape(tally.shape), self._cells(tally.keys), values, weights, details

    def _shape(self, shape: Shape) -> int:
        if (place := self._places.get(("shape", shape))) is None:
            columns = [column._asdict() for column in shape.columns]
            place = self._add("shape", shape, as_text(shape._asdict() | {"columns": columns}))
        return place

    def _owner(self, owner: Owner) -> int:
        if (place := self._places.get(("owner", owner))) is None:
            place = self._add("owner", owner, as_text(owner._asdict() | {"title": owner.title}))
        return place

    def _plain(self, figures: tuple[Any, ...]) -> int:
        place = self._places.get(("plain", figures))
        return self._add("plain", figures, figures) if place is None else place

    def _cells(self, cells: Key) -> int:
        if (place := self._places.get(("cells", cells))) is None:
            place = self._add("cells", cells, list(map(self._cell, cells)))
        return place

    def _cell(self, cell: Any) -> int:
        if isinstance(cell, tuple):
            return self._cells(cell)
        if (place := self._places.get(("cell", cell))) is None:
            place = self._add("cell", cell, as_text(cell))
            self.files.update([cell.file] if isinstance(cell, Frame) else [])
        return place

    def _add(self, kind: str, key: Any, item: Any) -> int:
        self._places[kind, key] = len(self.items)
        self.items.append(item)
        return len(self.items) - 1


def _holds_text(kind: str) -> bool:
    return kind in ("text", "frame", "line")


def as_text(value: Any) -> Any:
    """As plain data, with every text made printable. The scripts only ever set them as text."""
    return _printable(msgspec.to_builtins(value))


def _printable(value: Any) -> Any:
    if isinstance(value, str):
        return printable(value)
    if isinstance(value, dict):
        return {key: _printable(item) for key, item in value.items()}
    return list(map(_printable, value)) if isinstance(value, list | tuple) else value
