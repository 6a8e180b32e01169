"""A view as data, which the terminal, CSV and HTML each draw in their own way."""

from typing import Literal

from msgspec import Struct, field

from opprofd.analysis.units import format_bytes, format_ms, format_share

Kind = Literal["text", "stack", "id", "count", "number", "time", "share", "bytes"]
"""A stack is text, its frames outermost first and parted by " > "."""
Value = str | int | float | None
"""None is unknown. Text comes from the job as it is: whoever draws it must make it inert."""


class Column(Struct, frozen=True):
    name: str
    """Its heading, without a unit."""
    kind: Kind = "text"
    unit: str = ""
    """Of the values of a time column: s, ms, us or ns. Shares run from 0 to 1."""
    scaled: bool = False
    """No unit was asked for, so a person is shown each time in the unit that suits it."""

    @property
    def key(self) -> str:
        """A heading for programs, such as `self_ms`."""
        words = f"{self.name} {'bytes' if self.kind == 'bytes' else self.unit}".lower()
        return "_".join("".join(c if c.isalnum() else " " for c in words.replace("/", " per ")).split())

    @property
    def heading(self) -> str:
        return f"{self.name} ({self.unit})" if self.unit and not self.scaled else self.name

    def format(self, value: Value) -> str:
        """The value for a person to read."""
        if value is None:
            return "-"
        if isinstance(value, str) or self.kind == "id":
            return str(value)
        if self.kind == "time":
            return format_ms(value) if self.scaled else f"{value:,.{0 if self.unit == 'ns' else 3}f}"
        if self.kind == "share":
            return format_share(value)
        if self.kind == "bytes":
            return format_bytes(value)
        return f"{value:,.0f}" if self.kind == "count" else f"{value:,.2f}".removesuffix(".00")


class Table(Struct):
    title: str
    columns: list[Column] = field(default_factory=list)
    rows: list[tuple[Value, ...]] = field(default_factory=list)
    note: str = ""
    """How to read it. In a table without rows: why there are none, and how to get them."""
