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
_NEVER_DROPPED = ("kernel", "name")
_FIRST_TO_GO = ("dtypes", "module", "min", "max")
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
        (heading, *lines), left_out = _lines(table, len(rows), console.width if console.is_terminal else None)
        console.print(Text(heading, "underline"), soft_wrap=True)
        _write(console, lines)
        if len(rows) < len(table.rows):
            console.print(Text(f"{len(table.rows) - len(rows):,} more; --top N shows N rows", "dim"))
        if left_out:
            console.print(Text(f"a wider terminal or a pipe also shows: {', '.join(left_out)}", "dim"))
    if table.note:
        console.print(Text(printable(table.note), "dim" if rows else ""), soft_wrap=not console.is_terminal)


def _write(console: Console, lines: list[str]) -> None:
    console.file.write("".join(f"{line}\n" for line in lines))  # rich takes seconds over thousands of rows


def _lines(table: Table, row_count: int, width: int | None) -> tuple[list[str], list[str]]:
    """With the names of the columns that did not fit."""
    rows = table.rows[:row_count]
    cells = {
        index: [column.heading, *(printable(column.format(row[index])) for row in rows)]
        for index, column in enumerate(table.columns)
        if _says_something(table, index, row_count)
    }
    widths = {index: max(map(cell_len, texts)) for index, texts in cells.items()}
    if width:
        widths = _columns_that_fit(table, widths, width)
    left_out = [table.columns[index].name for index in cells if index not in widths]
    columns = [table.columns[index] for index in widths]
    lines = [
        _line(columns, [cells[index][row] for index in widths], list(widths.values()), cut=width is not None)
        for row in range(len(rows) + 1)
    ]
    stack = next((index for index, column in enumerate(table.columns) if column.kind == "stack"), None)
    if stack is None:
        return lines, left_out
    below = [_frames(printable(str(row[stack])), width) for row in rows]
    return lines[:1] + [
        line for head, frames in zip(lines[1:], below, strict=True) for line in (head, *frames)
    ], left_out


def _says_something(table: Table, index: int, row_count: int) -> bool:
    column = table.columns[index]
    if column.name in _SAME_EVERYWHERE and index and len({row[index] for row in table.rows}) == 1:
        return False
    return column.kind != "stack" and any(row[index] is not None for row in table.rows[:row_count])


def _columns_that_fit(table: Table, widths: dict[int, int], width: int) -> dict[int, int]:
    """By column. Figures are never cut: the widest texts give way, and then whole columns do."""
    texts = [index for index in widths if table.columns[index].kind == "text"]
    fitted = {index: min(wanted, width) for index, wanted in widths.items()}
    for _ in range(sum(fitted.values()) + len(_GAP) * (len(fitted) - 1) - width):
        widest = max(texts, key=fitted.__getitem__, default=None)
        if widest is None or fitted[widest] <= _NARROWEST:
            spare = _most_expendable(table, list(widths))
            rest = {index: wanted for index, wanted in widths.items() if index != spare}
            return fitted if spare is None else _columns_that_fit(table, rest, width)
        fitted[widest] -= 1
    return fitted


def _most_expendable(table: Table, shown: list[int]) -> int | None:
    """Never the first text, which names the row, nor figures by which the rows may be sorted."""
    names = {index: table.columns[index].name for index in shown}
    texts = [index for index in shown if table.columns[index].kind == "text"]
    first = [index for name in _FIRST_TO_GO for index in shown if names[index] == name]
    last = [index for index in reversed(texts[1:]) if index > 1 and names[index] not in _NEVER_DROPPED]
    for index in first + last:
        figures = [value for row in table.rows if isinstance(value := row[index], int | float)]
        if len(set(figures)) < 2 or figures != sorted(figures, reverse=True):
            return index
    return None


def _line(columns: list[Column], row: list[str], widths: list[int], cut: bool) -> str:
    parts = []
    for column, text, width in zip(columns, row, widths, strict=True):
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
