"""What `opprofd diff` prints."""

from rich.console import Console
from rich.text import Text

from opprofd.analysis.diff import ComparedRun, Diff, RowDiff, TableDiff
from opprofd.analysis.tables import Table
from opprofd.analysis.tables.layout import Field, Layout
from opprofd.analysis.text import printable
from opprofd.analysis.units import format_ms
from opprofd.cli.views.tables import print_table

_ROWS = 10
_FEWEST_ROWS = 4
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
        print_table(_table(section, top, Layout(unit=unit)), console, None)
    if diff.fail_above is None:
        return
    console.print()
    limit = f"{100 * diff.fail_above:g}%"
    if not (diff.failed or diff.judged):
        say(
            f"not judged: no row grew by more than {limit} per second, but the steps are unknown",
            "bold yellow",
        )
        return
    if not diff.failed:
        say(f"passed: no regression of more than {limit}", "bold green")
        return
    say(f"FAILED: slower by more than {limit}", "bold red")
    for found in diff.regressions:
        where = "" if found.section == "step" else f" per {found.per}, in {found.section}"
        say(f"  {_before_and_after(found.row)}{where}: {found.row.name}")


def _run(run: ComparedRun) -> str:
    steps = f", {run.steps:,} steps ({run.step_method})" if run.steps is not None else ""
    return f"{run.name}: {format_ms(run.duration_ms)} from {run.start}{steps}"


def _relative(row: RowDiff) -> str:
    return "new" if row.change is None else "gone" if not row.after_ms else f"{row.change:+.0%}"


def _before_and_after(row: RowDiff) -> str:
    return f"{format_ms(row.before_ms or 0)} -> {format_ms(row.after_ms or 0)} ({_relative(row)})"


def _table(section: TableDiff, top: int | None, layout: Layout) -> Table:
    """The rows that changed, the largest first, and then a few that may not have."""
    by_size = sorted(section.rows, key=lambda row: -abs(row.impact))
    changed = [row for row in by_size if row.outcome != "same" and abs(row.impact) >= _VISIBLE_IMPACT]
    others = [row for row in by_size if row.outcome == "same" or abs(row.impact) < _VISIBLE_IMPACT]
    rows = [*changed, *others][: top or min(max(len(changed), _FEWEST_ROWS), _ROWS)]
    fields = (  # names last, since those of kernels run to hundreds of characters
        Field("A", "time", "before_ms"),
        Field("B", "time", "after_ms"),
        Field("B - A", "time", "delta_ms"),
        Field("change", "id", _relative),
        Field("is", "id", lambda row: "noise" if row.outcome == "same" else row.outcome),
        Field("name", "text", "name"),
        Field("shapes", "text", "shapes"),
    )
    rest, rest_changed = len(section.rows) - len(rows), max(len(changed) - len(rows), 0)
    note = f"{rest:,} more, of which {rest_changed or 'none'} changed; --top N shows N rows" if rest else ""
    return layout.table(
        f"{section.name.capitalize()}, {section.method}, per {section.per}", rows, fields, note
    )
