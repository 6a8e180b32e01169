"""A table as plain data: its rows and columns are chosen, ordered and cut, and only remain to be drawn."""

from typing import Literal

from msgspec import Struct

from opprofd.analysis.window.stacks import Frame
from opprofd.analysis.window.wording import file_and_line, labelling_files, place
from opprofd.common.units import format_bytes, format_ms, format_share

ColumnKind = Literal["text", "frame", "line", "stack", "id", "count", "number", "time", "share", "bytes"]
"""A `line` is a frame that is written without its function. A `stack` has a text a frame, outermost first."""
Value = str | int | float | Frame | tuple[str, ...] | None
"""None is unknown. Text comes from the job as it is: whoever draws it must make it inert."""


class Column(Struct, frozen=True):
    name: str
    kind: ColumnKind = "text"
    group: str = ""
    """Such as `sampled`, which stands before or above the name."""
    additive: bool = False
    """Its values are parts of a whole."""
    unit: str = ""
    """Of times: s, ms, us or ns. Without one they are milliseconds, each written in the unit that suits it."""
    unit_in_cells: bool = False
    decimals: int | None = None
    """Of numbers that should line up."""
    file_labels: tuple[tuple[str, str], ...] = ()
    """Each of its frames' files that has a namesake, and how it is written."""

    @property
    def is_text(self) -> bool:
        return self.kind in ("text", "frame", "line")

    @property
    def key(self) -> str:
        """A heading for programs, such as `self_ms`."""
        unit = {"bytes": "bytes", "time": self.unit or "ms"}.get(self.kind, "")
        words = f"{self.group} {self.name} {unit}".lower().replace("/", " per ")
        return "_".join("".join(c if c.isalnum() else " " for c in words).split())

    @property
    def heading(self) -> str:
        unit = f"({self.unit})" if self.unit and not self.unit_in_cells else ""
        return f"{self.group} {self.name} {unit}".strip()

    def format(self, value: Value) -> str:
        """The value for a person to read."""
        if value is None:
            return "-"
        if isinstance(value, Frame):
            with labelling_files(dict(self.file_labels)):
                return file_and_line(value) if self.kind == "line" else place(value)
        if isinstance(value, tuple):
            return " > ".join(value)
        if isinstance(value, str) or self.kind == "id":
            return str(value)
        if self.kind == "time" and self.unit:
            return f"{value:,.{0 if self.unit == 'ns' else 3}f}" + f" {self.unit}" * self.unit_in_cells
        if formatter := {"time": format_ms, "share": format_share, "bytes": format_bytes}.get(self.kind):
            return formatter(value)
        if self.decimals is not None:
            return f"{value:,.{self.decimals}f}"
        return f"{value:,.0f}" if self.kind == "count" else f"{value:,.2f}".removesuffix(".00")


class Table(Struct):
    title: str
    columns: list[Column]
    rows: list[tuple[Value, ...]]
    all_rows: int
    """How many there were before the cut."""
    note: str = ""
    """How to read it. In a table without rows: why there are none, and how to get them."""
    optional_columns: list[str] = []
    """Those that a narrow terminal may leave out, the least useful first."""
    details: "list[list[Table]]" = []
    """If there are any: for each row, the tables that it opens into."""
    name: str = ""
    """Tells it from the other tables of its view, where its title may vary."""
    scope: Literal["job", "shown", "latest"] = "job"
    """It may be only of the rank whose step is shown, or only of each rank's latest moment."""
