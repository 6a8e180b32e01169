"""Drawing tables in a terminal. A rich Table would cost the live screen several times the CPU."""

from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from opprofd.analysis.views import Column, Table
from opprofd.cli.views.console import line
from opprofd.common.text import printable

_GAP = "  "
_READABLE = 14
_NARROWEST = 6
_WIDEST_PADDING = 64
_INNER_FRAMES = 8


def print_tables(tables: Sequence[Table], console: Console) -> None:
    """On a pipe nothing is cut, so that grep and awk see whole names."""
    for index, table in enumerate(tables):
        if index:
            console.print()
        if table.title:
            console.print(Text(printable(table.title), "bold"), soft_wrap=True)
        if table.rows and not table.title:  # plain lines, for scripts
            _write(console, [printable(str(row[0])) for row in table.rows])
        elif table.rows:
            _print_rows(table, console)
        if table.note:
            note = Text(printable(table.note), "dim" if table.rows else "")
            console.print(note, soft_wrap=not console.is_terminal)


def _print_rows(table: Table, console: Console) -> None:
    width = console.width if console.is_terminal else None
    (heading, *lines), left_out = aligned(table, width, keep_ends=True)
    console.print(Text(heading, "underline"), soft_wrap=True)
    for text, row in zip(lines, table.rows, strict=True):
        frames = row[-1] if isinstance(row[-1], tuple) else ()
        if width and len(frames) > _INNER_FRAMES + 1:
            frames = (f"({len(frames) - _INNER_FRAMES} outer frames)", *frames[-_INNER_FRAMES:])
        _write(console, [text, *(f"      {printable(frame)}" for frame in frames)])
    if cut := table.all_rows - len(table.rows):
        console.print(Text(f"{cut:,} more; --top N shows N rows", "dim"))
    if left_out:
        console.print(Text(f"a wider terminal or a pipe also shows: {', '.join(left_out)}", "dim"))


def _write(console: Console, lines: list[str]) -> None:
    console.file.write("".join(f"{line}\n" for line in lines))  # rich takes seconds over thousands of rows


def summary_lines(table: Table, width: int) -> list[Text]:
    """The first heading stands in for the title. A stack's frames go down in steps beside its figures."""
    if not table.rows:
        return []
    (heading, *texts), _ = aligned(table, width, keep_ends=True, readable=width)
    if table.columns[-1].kind != "stack":
        name = table.columns[0].name
        rows = (line((text, "dim" if text.lstrip().startswith("(") else "")) for text in texts)
        return [line((heading.replace(name, name.upper(), 1), "bold")), *rows]
    lines = [line((table.title.upper(), "bold"), (f"  {table.note}", "dim"))]
    for figures, (*_, frames) in zip(texts, table.rows, strict=True):
        for depth, frame in enumerate(frames if isinstance(frames, tuple) else ()):
            margin = (" " * (len(figures) + depth) if depth else figures) + _GAP
            lines.append(line((margin, "bold"), (frame, "dim" if frame.startswith("[") else "")))
    return lines


def aligned(
    table: Table, width: int | None, keep_ends: bool = False, readable: int = _READABLE
) -> tuple[list[str], list[str]]:
    """The headings and each row as a line, without stacks; and the names of the columns that did not fit.

    With `keep_ends` a long text loses its middle: one end has the name, and the other the line number.
    Texts are cut down to `readable` before an optional column goes.
    """
    cells = {
        column: [column.heading, *(printable(column.format(row[index])) for row in table.rows)]
        for index, column in enumerate(table.columns)
        if column.kind != "stack"
    }
    wanted = {column: max(map(cell_len, texts)) for column, texts in cells.items()}
    widths = _fitted(wanted, table.optional_columns, width, readable) if width else wanted

    def padded(text: str, column: Column) -> str:
        room = widths[column] if width else min(widths[column], _WIDEST_PADDING)
        if width and cell_len(text) > room:
            tail = set_cell_size(text[::-1], (room - 1) // 2)[::-1] if keep_ends else ""
            return f"{set_cell_size(text, room - 1 - cell_len(tail))}…{tail}"
        padding = " " * (room - cell_len(text))
        return text + padding if column.is_text else padding + text

    columns = [[padded(text, column) for text in cells[column]] for column in widths]
    lines = [_GAP.join(row).rstrip() for row in zip(*columns, strict=True)]
    return lines, [column.name for column in cells if column not in widths]


def _fitted(wanted: dict[Column, int], optional: list[str], width: int, readable: int) -> dict[Column, int]:
    """Figures are never cut. The widest texts give way, then the optional columns, then the texts again."""
    texts = [column for column in wanted if column.is_text]
    widths = {column: min(room, width) for column, room in wanted.items()}
    for _ in range(sum(widths.values()) + len(_GAP) * (len(widths) - 1) - width):
        widest = max(texts, key=widths.__getitem__, default=None)
        if optional and (widest is None or widths[widest] <= readable):
            rest = {column: room for column, room in wanted.items() if column.name != optional[0]}
            return _fitted(rest, optional[1:], width, readable)
        if widest and widths[widest] > _NARROWEST:
            widths[widest] -= 1
    return widths
