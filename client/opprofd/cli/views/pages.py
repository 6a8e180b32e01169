"""The live screen's pages, cut to the terminal's size."""

from rich.text import Text

from opprofd.analysis.report import Report
from opprofd.cli.views import rankings, sections
from opprofd.cli.views.layout import line, wrapped

_KEYS = "q quit  o operators  s stacks  r ranks  f findings  ? help"
PAGE_KEYS = "osrf?"
_HELP = """\
KEYS   o operators   s stacks   r processes   f findings   q or Ctrl-C quit
       The same key again, or Esc, comes back. Quitting leaves the job running.

cost      the share of the job's time lost to tracing and to ptrace stops
lost      samples and windows that were dropped
sampled   CPU time, from native stack snapshots; on a GPU job it is host time
self      without the operators called inside; total is with them
traced    exact, from the framework's profiler, in the traced windows only
(name)    time outside operators
wall      the training threads' time, waiting included, by your innermost line

All figures are since the start."""


def page(report: Report, key: str, width: int, height: int) -> list[Text]:
    """Everything but the footer, in at most `height` lines where it can be done."""
    top: list[Text] = [sections.header(report, width), *sections.verdict(report), Text()]
    room = height - len(top) - 1
    if key == "?":
        return [*top, Text(_HELP)]
    if key == "o":
        return [*top, *rankings.operators(report, width, room)]
    if key == "s":
        return [*top, *rankings.stacks(report, room)]
    if key == "r":
        return [*top, *rankings.ranks(report, width, room, with_workers=True)]
    if key == "f":
        gaps = map(wrapped, sections.gaps(report, with_remedies=True))
        return [
            top[0],
            *map(wrapped, sections.verdict(report)),
            *sections.findings(report, width),
            Text(),
            *gaps,
        ]
    return top + _overview(report, width, room + 1)


def _overview(report: Report, width: int, room: int) -> list[Text]:
    if not report.processes:
        return [line("waiting for the first samples...")]
    figures = [
        *sections.phases(report, width),
        *sections.gauges(report, max(room // 8, 2)),
        *sections.timer(report),
    ]
    parts: list[Text] = [*figures, Text()] if figures else []
    room -= len(parts)
    trainers = sum(process.role == "trainer" for process in report.processes)
    if trainers > 1:
        rows = min(trainers, max(room // 4, 2))
        parts += [*rankings.ranks(report, width, rows, with_workers=False), Text()]
        room -= rows + 2
    line_rows = min(len(report.lines), max(room // 3 - 1, 2))
    if report.operators:
        rows = min(len(report.operators), room - 1 - (line_rows + 2) * bool(line_rows))
        parts += [*rankings.operators(report, width, rows), Text()]
        room -= rows + 2
    return parts + rankings.user_lines(report, width, room - 1) * bool(report.lines)


def footer(report: Report, warning: str, height: int) -> list[Text]:
    notes = [line((warning, "bold red"))] * bool(warning)
    notes += sections.gaps(report, with_remedies=False)[: max(height // 12, 1)]
    traced = any(source.name == "trace" for source in report.sources)
    return [*notes, line((_KEYS + "  --trace adds shapes" * (not traced), "dim"))]
