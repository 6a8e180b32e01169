"""The summary: printed when profiling ends, and by `opprofd report`. `diagnose` prints its upper part."""

from collections.abc import Iterator, Mapping

from rich.console import Console

from opprofd.analysis.report import Report
from opprofd.analysis.views.catalogue import summary_tables
from opprofd.analysis.views.code import stack_summary
from opprofd.analysis.views.files import tells_files_apart
from opprofd.analysis.views.layout import Layout
from opprofd.analysis.window.jobs import JobKey
from opprofd.cli.views import sections
from opprofd.cli.views.console import job_heading, line, print_blocks, wrapped
from opprofd.cli.views.tables import summary_lines

_STACKS = 3
_WIDEST = 120


def each_job(reports: Mapping[JobKey, Report], console: Console) -> Iterator[Report]:
    """Prints a heading before each, if there are several."""
    for index, (job, report) in enumerate(reports.items()):
        if index:
            console.print()
        if len(reports) > 1:
            console.print(job_heading(job.id or "(unnamed)", job.user))
        yield report


@tells_files_apart
def print_summary(
    report: Report, console: Console, top: int | None = None, brief: bool = False, unit: str | None = None
) -> None:
    """`brief` leaves out all but the first tables, for progress on a pipe."""
    width, layout = min(console.width, _WIDEST), Layout("summary", unit=unit, top=top)
    head = [sections.header(report, width), *map(wrapped, sections.verdict(report))]
    blocks = [
        head if brief else head + sections.findings(report, width),
        sections.figures(report, width, layout),
        *(summary_lines(table, width) for table in summary_tables(report, layout)),
        [] if report.processes else [line("nothing was measured")],
    ]
    if not brief:
        blocks.append(sections.gpu_notes(report, width))
        blocks.append(summary_lines(stack_summary(report, Layout("summary", unit=unit, top=_STACKS)), width))
        blocks.append(sections.source_notes(report, with_remedies=True))
        if report.sources and not any(source.name == "trace" for source in report.sources):
            blocks[-1].append(
                line(("add --trace for exact calls, shapes, call sites and GPU kernels", "dim"))
            )
    print_blocks(console, width, blocks)


@tells_files_apart
def print_diagnosis(report: Report, console: Console) -> None:
    width = min(console.width, _WIDEST)
    blocks = [
        [sections.header(report, width)],
        [*map(wrapped, sections.verdict(report)), *sections.findings(report, width)],
        sections.figures(report, width, Layout("summary"), timer=False),
        sections.gpu_notes(report, width),
        sections.source_notes(report, with_remedies=True),
    ]
    print_blocks(console, width, blocks)
