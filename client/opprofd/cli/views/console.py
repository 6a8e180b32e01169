"""The console that all views print to, and lines of text. Every name from the job passes through `printable` here."""

import sys
import textwrap
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.text import Text

from opprofd.common.text import printable

_PLAIN_WIDTH = 120


def make_console(stderr: bool = False) -> Console:
    """It reads no markup, since names come from the job. Pass them through `printable` as well."""
    stream = sys.stderr if stderr else sys.stdout
    if hasattr(stream, "reconfigure"):
        stream.reconfigure(errors="replace")  # for locales that cannot draw the bars
    width = None if stream.isatty() else _PLAIN_WIDTH
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def line(*parts: str | tuple[str, str]) -> Text:
    """One line that is cut off rather than wrapped. A part is text, or text and its style."""
    styled = (printable(part) if isinstance(part, str) else (printable(part[0]), part[1]) for part in parts)
    return Text.assemble(*styled, no_wrap=True, overflow="ellipsis")


def job_heading(name: str, user: str = "") -> Text:
    """Stands above all that is said of one job, where there are several."""
    return line((f" job {name} ", "bold reverse"), f"  of {user}" * bool(user))


def wrapped(text: Text) -> Text:
    text.no_wrap, text.overflow = False, "fold"
    return text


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
