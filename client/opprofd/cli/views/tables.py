"""Tables in a terminal. On a pipe nothing is cut, so that grep and awk see whole names."""

from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from opprofd.analysis.tables import Column, Table
from opprofd.analysis.text import printable

_GAP = "  "
_NARROWEST = 14
_WIDEST_PADDING = 64
_SAME_EVERYWHERE = ("host", "role", "kind")
"""Left out where every row has the same value."""
_NEVER_DROPPED = ("kernel", "name", "shapes")
_INNER_FRAMES = 8


def print_tables(tables: Sequence[Table], console: Console, top: int | None) -> None:
    for index, table in enumerate(tables):
        if index:
            console.print()
        print_table(table, console, top)


def print_table(table: Table, console: Console, top: int | None) -> None:
    if table.title:
        console.print(Text(printable(table.title), "bold"), soft_wrap=True)
    rows = table.rows[:top]
    if rows and not table.title:  # plain lines, for scripts
        _write(console, [printable(str(row[0])) for row in rows])
    elif rows:
        heading, *lines = _lines(table, len(rows), console.width if console.is_terminal else None)
        console.print(Text(heading, "underline"), soft_wrap=True)
        _write(console, lines)
        if len(rows) < len(table.rows):
            console.print(Text(f"{len(table.rows) - len(rows):,} more; --top N shows N rows", "dim"))
    if table.note:
        console.print(Text(printable(table.note), "dim" if rows else ""), soft_wrap=not console.is_terminal)


def _write(console: Console, lines: list[str]) -> None:
    console.file.write("".join(f"{line}\n" for line in lines))  # rich takes seconds over thousands of rows


def _lines(table: Table, row_count: int, width: int | None) -> list[str]:
    rows = table.rows[:row_count]
    shown = [index for index in range(len(table.columns)) if _says_something(table, index, row_count)]
    columns = [table.columns[index] for index in shown]
    cells = [[column.heading for column in columns]]
    cells += [[printable(table.columns[index].format(row[index])) for index in shown] for row in rows]
    widths = [max(cell_len(row[index]) for row in cells) for index in range(len(columns))]
    if width:
        widths = _fitted(columns, widths, width)
    lines = [_line(columns, row, widths, cut=width is not None) for row in cells]
    stack = next((index for index, column in enumerate(table.columns) if column.kind == "stack"), None)
    if stack is None:
        return lines
    below = [_frames(printable(str(row[stack])), width) for row in rows]
    return lines[:1] + [
        line for head, frames in zip(lines[1:], below, strict=True) for line in (head, *frames)
    ]


def _says_something(table: Table, index: int, row_count: int) -> bool:
    column = table.columns[index]
    if column.name in _SAME_EVERYWHERE and index and len({row[index] for row in table.rows}) == 1:
        return False
    return column.kind != "stack" and any(row[index] is not None for row in table.rows[:row_count])


def _fitted(columns: list[Column], widths: list[int], width: int) -> list[int]:
    """Figures are never cut: the widest texts give way, and then the last columns do."""
    texts = [index for index, column in enumerate(columns) if column.kind == "text"]
    fitted = [min(wanted, width) for wanted in widths]
    for _ in range(sum(fitted) + len(_GAP) * (len(fitted) - 1) - width):
        widest = max(texts, key=fitted.__getitem__, default=None)
        if widest is None or fitted[widest] <= _NARROWEST:
            can_drop = (
                len(texts) > 1 and texts[-1] == len(columns) - 1 and columns[-1].name not in _NEVER_DROPPED
            )
            return _fitted(columns[:-1], widths[:-1], width) if can_drop else fitted
        fitted[widest] -= 1
    return fitted


def _line(columns: list[Column], row: list[str], widths: list[int], cut: bool) -> str:
    parts = []
    for column, text, width in zip(columns, row, widths, strict=False):
        if cut and cell_len(text) > width:
            text = _shortened(text, width)
        padding = " " * ((width if cut else min(width, _WIDEST_PADDING)) - cell_len(text))
        parts.append(text + padding if column.kind == "text" else padding + text)
    return _GAP.join(parts).rstrip()


def _shortened(text: str, width: int) -> str:
    """Both ends are kept: one has the name, and the other the line number."""
    tail = set_cell_size(text[::-1], (width - 1) // 2)[::-1]
    return f"{set_cell_size(text, width - 1 - cell_len(tail))}…{tail}"


def _frames(stack: str, width: int | None) -> list[str]:
    frames = stack.split(" > ")
    if width and len(frames) > _INNER_FRAMES + 1:
        frames = [f"({len(frames) - _INNER_FRAMES} outer frames)", *frames[-_INNER_FRAMES:]]
    return [f"      {frame}" for frame in frames if frame]
