"""The list of `check`."""

from collections.abc import Iterable

from rich.text import Text

from opprofd.cli.views.console import make_console
from opprofd.common.text import printable
from opprofd.protos.v1.inspect_pb2 import SOURCE_STATE_DEGRADED, SOURCE_STATE_OK, CheckItem

_STATES = {SOURCE_STATE_OK: "ok", SOURCE_STATE_DEGRADED: "degraded"}
_STYLES = {"ok": "green", "degraded": "yellow", "off": "red"}
_INDENT = 18


def as_json(item: CheckItem) -> dict[str, str | None]:
    state = _STATES.get(item.state, "off")
    return {"name": item.name, "state": state, "detail": item.detail, "remedy": item.remedy or None}


def print_checks(rows: Iterable[CheckItem]) -> None:
    """A remedy is given once, and never broken over lines, so that its command can be copied."""
    console, remedies = make_console(), set()
    for row in rows:
        state = _STATES.get(row.state, "off")
        margin = Text.assemble((f"{printable(row.name):<8}", "bold"), (f"{state:<10}", _STYLES[state]))
        for line in Text(printable(row.detail)).wrap(console, max(20, console.width - _INDENT)):
            console.print(margin + line, soft_wrap=True)
            margin = Text(" " * _INDENT)
        if row.remedy and row.remedy not in remedies:
            remedies.add(row.remedy)
            console.print(f"{' ' * _INDENT}-> {printable(row.remedy)}", style="cyan", soft_wrap=True)
