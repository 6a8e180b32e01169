"""The list of `check`."""

from collections.abc import Iterable

from msgspec import Struct
from rich.console import Console
from rich.text import Text

from opprofd.common.text import printable
from opprofd.protos.v1.inspect_pb2 import SOURCE_STATE_DEGRADED, SOURCE_STATE_OK, CheckItem

_STATES = {SOURCE_STATE_OK: "ok", SOURCE_STATE_DEGRADED: "degraded"}
_STYLES = {"ok": "green", "degraded": "yellow", "off": "red"}
_INDENT = 18


class CheckRow(Struct):
    name: str
    state: str
    detail: str
    remedy: str | None


def check_rows(items: Iterable[CheckItem]) -> list[CheckRow]:
    return [
        CheckRow(item.name, _STATES.get(item.state, "off"), item.detail, item.remedy or None)
        for item in items
    ]


def print_checks(rows: Iterable[CheckRow], console: Console) -> None:
    """A remedy is given once, and never broken over lines, so that its command can be copied."""
    remedies = set()
    for row in rows:
        margin = Text.assemble(
            (f"{printable(row.name):<8}", "bold"), (f"{row.state:<10}", _STYLES[row.state])
        )
        for line in Text(printable(row.detail)).wrap(console, max(20, console.width - _INDENT)):
            console.print(margin + line, soft_wrap=True)
            margin = Text(" " * _INDENT)
        if row.remedy and row.remedy not in remedies:
            remedies.add(row.remedy)
            console.print(f"{' ' * _INDENT}-> {printable(row.remedy)}", style="cyan", soft_wrap=True)
