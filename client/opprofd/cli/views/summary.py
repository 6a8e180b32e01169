"""The summary: printed when profiling ends, and by `opprofd report`."""

from functools import partial

from rich.console import Console
from rich.text import Text

from opprofd.analysis.report import Report
from opprofd.analysis.units import format_in_unit, format_ms
from opprofd.cli.views import rankings, sections
from opprofd.cli.views.layout import line, print_blocks, wrapped

_ROWS = 12
_STACKS = 3
_WIDEST = 120


def print_summary(
    report: Report, console: Console, top: int | None = None, brief: bool = False, unit: str | None = None
) -> None:
    """`brief` leaves out all but the first tables, for progress on a pipe."""
    show_ms = partial(format_in_unit, unit=unit) if unit else format_ms
    width = min(console.width, _WIDEST)
    rows = top + 1 if top else _ROWS
    head = [sections.header(report, width), *map(wrapped, sections.verdict(report))]
    blocks: list[list[Text]] = [
        [*head, *([] if brief else sections.findings(report, width))],
        [
            *sections.phases(report, width),
            *sections.gauges(report, most_gpus=8, show_ms=show_ms),
            *sections.timer(report, show_ms),
        ],
    ]
    if sum(process.role == "trainer" for process in report.processes) > 1:
        most = rows if top or brief else len(report.processes)
        blocks.append(rankings.ranks(report, width, most, with_workers=False, show_ms=show_ms))
    if report.operators:
        blocks.append(rankings.operators(report, width, rows, show_ms))
    if report.lines:
        blocks.append(rankings.user_lines(report, width, rows if top else _ROWS // 2, show_ms))
    if not report.processes:
        blocks.append([line("nothing was measured")])
    if not brief:
        blocks.append(rankings.stacks(report, _STACKS, show_ms) if report.stacks else [])
        blocks.append([*map(wrapped, sections.gaps(report, with_remedies=True))])
        if report.sources and not any(source.name == "trace" for source in report.sources):
            blocks[-1].append(
                line(("add --trace for exact calls, shapes, call sites and GPU kernels", "dim"))
            )
    print_blocks(console, width, blocks)
