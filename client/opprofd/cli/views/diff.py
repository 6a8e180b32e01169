"""What `opprofd diff` prints."""

from rich.console import Console
from rich.text import Text

from opprofd.analysis.diff.model import ComparedRun, Diff, Regression, RowDiff, Throughput
from opprofd.analysis.views.diff import diff_tables, relative_change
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
    if diff.throughput and diff.step:
        say(_throughput(diff.throughput), _STYLES[diff.throughput.outcome])
        say(f"step time: {_before_and_after(diff.step)}{_interval(diff.throughput)}")
    for note in diff.notes:
        say(f"note: {note}", "yellow")
    for table in diff_tables(diff, Layout("terminal", unit=unit, top=top)):
        console.print()
        print_tables([table], console)
    if diff.fail_above is None:
        return
    console.print()
    limit = f"{100 * diff.fail_above:g}%"
    if not (diff.failed or diff.judged):
        say(f"not judged: {diff.not_judged_because}", "bold yellow")
    elif not diff.failed:
        say(f"passed: no regression of more than {limit}", "bold green")
    else:
        say(f"FAILED: slower by more than {limit}", "bold red")
    for found in diff.regressions:
        say(f"  {_regression(found)}")


def _run(run: ComparedRun) -> str:
    text = f"{run.name}: {format_ms(run.duration_ms)} from {run.start}"
    if run.steps is not None:
        unit = f"{run.step_unit}, estimated" if run.step_method == "estimated" else run.step_unit
        text += f", {run.steps:,} steps of {format_ms(run.step_ms or 0)} ({unit})"
    return text + ", hung" * run.hung


def _throughput(throughput: Throughput) -> str:
    before, after = throughput.before_per_second, throughput.after_per_second
    times = f"{max(before / after, after / before):.2f} times as {'fast' if after > before else 'slow'}"
    words = "within noise" if throughput.outcome == "same" else times
    return f"throughput: {_rate(before)} -> {_rate(after)} steps/s, {words}"


def _rate(per_second: float) -> str:
    return f"{per_second:.3g}" if per_second < 100 else f"{per_second:,.0f}"


def _interval(throughput: Throughput) -> str:
    low, high = throughput.step_change_low, throughput.step_change_high
    return (
        ", from too few steps for an interval" if low is None else f", 95% interval {low:+.0%} to {high:+.0%}"
    )


def _regression(found: Regression) -> str:
    if found.section == "progress":
        return found.row.name
    where = "" if found.section == "step" else f" per {found.per}, in {found.section}"
    return f"{_before_and_after(found.row)}{where}: {found.row.name}"


def _before_and_after(row: RowDiff) -> str:
    return f"{format_ms(row.before_ms or 0)} -> {format_ms(row.after_ms or 0)} ({relative_change(row)})"
