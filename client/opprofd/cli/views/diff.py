"""What `opprofd diff` prints."""

from rich.console import Console
from rich.text import Text

from opprofd.analysis.diff import ComparedRun, Diff, RowDiff
from opprofd.analysis.views.diff import diff_table, relative_change
from opprofd.analysis.views.layout import Layout
from opprofd.cli.views.tables import print_tables
from opprofd.common.text import printable
from opprofd.common.units import format_ms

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
        print_tables([diff_table(section, Layout("terminal", unit=unit, top=top))], console)
    if diff.fail_above is None:
        return
    console.print()
    limit = f"{100 * diff.fail_above:g}%"
    if not (diff.failed or diff.judged):
        why = f"no row grew by more than {limit} per second, but the steps are unknown"
        say(f"not judged: {why}", "bold yellow")
    elif not diff.failed:
        say(f"passed: no regression of more than {limit}", "bold green")
    else:
        say(f"FAILED: slower by more than {limit}", "bold red")
    for found in diff.regressions:
        where = "" if found.section == "step" else f" per {found.per}, in {found.section}"
        say(f"  {_before_and_after(found.row)}{where}: {found.row.name}")


def _run(run: ComparedRun) -> str:
    steps = f", {run.steps:,} steps ({run.step_method})" if run.steps is not None else ""
    return f"{run.name}: {format_ms(run.duration_ms)} from {run.start}{steps}"


def _before_and_after(row: RowDiff) -> str:
    return f"{format_ms(row.before_ms or 0)} -> {format_ms(row.after_ms or 0)} ({relative_change(row)})"
