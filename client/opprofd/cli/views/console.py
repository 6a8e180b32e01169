"""The console that all views print to."""

import sys

from rich.console import Console

_PLAIN_WIDTH = 120


def make_console(stderr: bool = False) -> Console:
    """It reads no markup, since names come from the job. Pass them through `printable` as well."""
    stream = sys.stderr if stderr else sys.stdout
    if hasattr(stream, "reconfigure"):
        stream.reconfigure(errors="replace")  # for locales that cannot draw the bars
    width = None if stream.isatty() else _PLAIN_WIDTH
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)
