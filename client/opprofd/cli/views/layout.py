"""Lines and columns. Every name from the job passes through `printable` here."""

import os
import textwrap
from collections.abc import Callable, Iterable, Sequence

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from opprofd.analysis.report import Report
from opprofd.analysis.report.processes import ProcessRow
from opprofd.analysis.stacks import Frame
from opprofd.analysis.text import printable

ShowMs = Callable[[float], str]

_GAP = "  "
_NARROWEST = 6


def line(*parts: str | tuple[str, str]) -> Text:
    """One line that is cut off rather than wrapped. A part is text, or text and its style."""
    styled = (printable(part) if isinstance(part, str) else (printable(part[0]), part[1]) for part in parts)
    return Text.assemble(*styled, no_wrap=True, overflow="ellipsis")


def wrapped(text: Text) -> Text:
    text.no_wrap, text.overflow = False, "fold"
    return text


def grid(width: int, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> list[Text]:
    """A heading that begins with > is of figures, which are never cut; text columns share the rest.

    A rich Table would cost the live view several times the CPU.
    """
    table = [[heading.removeprefix(">") for heading in headings], *([*map(printable, row)] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    texts = [index for index, heading in enumerate(headings) if not heading.startswith(">")]
    for _ in range(sum(widths) + len(_GAP) * (len(widths) - 1) - width):
        widest = max(texts, key=widths.__getitem__)
        widths[widest] = max(widths[widest] - 1, _NARROWEST)

    def fitted(cell: str, index: int) -> str:
        spare = widths[index] - cell_len(cell)
        if spare < 0:
            return set_cell_size(cell, widths[index] - 1) + "…"
        return cell + " " * spare if index in texts else " " * spare + cell

    styles = ["bold", *("dim" if row[0].startswith("(") else "" for row in table[1:])]
    return [
        line((_GAP.join(fitted(cell, index) for index, cell in enumerate(row)).rstrip(), style))
        for row, style in zip(table, styles, strict=True)
    ]


def hanging(label: str, text: str, width: int) -> list[Text]:
    """`text` wrapped beside a dim label. Paths and commands are not broken, so that they can be copied."""
    rows = textwrap.wrap(
        printable(text), max(width - len(label), 20), break_long_words=False, break_on_hyphens=False
    )
    return [
        wrapped(line((" " * len(label) if index else label, "dim"), row)) for index, row in enumerate(rows)
    ]


def print_blocks(console: Console, width: int, blocks: Iterable[Sequence[Text]]) -> None:
    """With an empty line between those that have any lines."""
    for index, block in enumerate(filter(None, blocks)):
        if index:
            console.print()
        for text in block:
            console.print(text, width=width, no_wrap=text.no_wrap, overflow=text.overflow)


def place(frame: Frame) -> str:
    return f"{os.path.basename(frame.file)}:{frame.line}" if frame.file else ""


def main_processes(report: Report) -> list[ProcessRow]:
    return [process for process in report.processes if process.role == "trainer"] or report.processes
