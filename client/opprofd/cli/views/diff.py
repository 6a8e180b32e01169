"""What `opprofd diff` prints."""

from rich.console import Console
from rich.text import Text

from opprofd.analysis.diff import Change, Diff, Run, Section
from opprofd.analysis.tables import Table
from opprofd.analysis.tables.layout import Field, Layout
from opprofd.analysis.text import printable
from opprofd.analysis.units import format_ms
from opprofd.cli.views.tables import print_table

_ROWS = 10
_VISIBLE_IMPACT = 0.001
_STYLES = {"slower": "bold red", "faster": "bold green", "same": "bold"}


def print_diff(diff: Diff, console: Console, top: int | None, unit: str | None) -> None:
    def say(text: str, style: str = "") -> None:
        console.print(Text(printable(text), style), soft_wrap=True)

    say(f"A  {_run(diff.before)}")
    say(f"B  {_run(diff.after)}")
    if diff.step:
        words = "within noise" if diff.step.outcome == "same" else diff.step.outcome
        say(f"step time: {_before_and_after(diff.step)}, {words}", _STYLES[diff.step.outcome])
    for note in diff.notes:
        say(f"note: {note}", "yellow")
    for section in diff.sections:
        console.print()
        print_table(_table(section, top, Layout(unit=unit)), console, top or _ROWS)
    if diff.fail_above is None:
        return
    console.print()
    limit = f"{100 * diff.fail_above:g}%"
    if not diff.failed:
        say(f"passed: no regression of more than {limit}", "bold green")
        return
    say(f"FAILED: slower by more than {limit}", "bold red")
    for found in diff.regressions:
        where = "" if found.section == "step" else f" per {found.per}, in {found.section}"
        say(f"  {found.row.name}: {_before_and_after(found.row)}{where}")


def _run(run: Run) -> str:
    steps = f", {run.steps:,} steps ({run.step_method})" if run.steps is not None else ""
    return f"{run.name}: {format_ms(run.duration_ms)} from {run.start}{steps}"


def _relative(row: Change) -> str:
    return "new" if row.change is None else "gone" if not row.after_ms else f"{row.change:+.0%}"


def _before_and_after(row: Change) -> str:
    return f"{format_ms(row.before_ms or 0)} -> {format_ms(row.after_ms or 0)} ({_relative(row)})"


def _table(section: Section, top: int | None, layout: Layout) -> Table:
    """Rows that changed come first. Those within noise are shown only when --top asks for more."""
    changed = [row for row in section.rows if row.outcome != "same" and abs(row.impact) >= _VISIBLE_IMPACT]
    others = [row for row in section.rows if row.outcome == "same" or abs(row.impact) < _VISIBLE_IMPACT]
    rows = sorted(changed, key=lambda row: -abs(row.impact))
    if top:
        rows += sorted(others, key=lambda row: -abs(row.impact))
    fields = (
        Field(section.name.removesuffix("s"), "text", "name"),
        Field("shapes", "text", "shapes"),
        Field("A", "time", "before_ms"),
        Field("B", "time", "after_ms"),
        Field("B - A", "time", "delta_ms"),
        Field("change", "id", _relative),
        Field("", "id", lambda row: "noise" if row.outcome == "same" else row.outcome),
    )
    if section.name == "shapes":
        fields = (fields[0]._replace(name="operator"), *fields[1:])
    note = "" if top or not others else f"{len(others):,} {'more ' * bool(rows)}within noise, or tiny"
    return layout.table(
        f"{section.name.capitalize()}, {section.method}, per {section.per}", rows, fields, note
    )
