"""The live screen's pages, cut to the terminal's size."""

from collections.abc import Mapping

from rich.text import Text

from opprofd.analysis.report import Report
from opprofd.analysis.views import code, job, operators
from opprofd.analysis.views.catalogue import screen_tables
from opprofd.analysis.views.files import tells_files_apart
from opprofd.analysis.views.layout import Layout
from opprofd.analysis.window.jobs import JobKey
from opprofd.cli.views import sections
from opprofd.cli.views.console import line, wrapped
from opprofd.cli.views.jobs import job_list
from opprofd.cli.views.tables import summary_lines

KEYS = "q quit  o operators  l lines  s stacks  r ranks  f findings  ? help"
KEYS_OF_ONE_JOB = "q quit  j next job  0 all  o operators  l lines  s stacks  r ranks  f findings"
KEYS_OF_JOBS = "q quit  1-9 open that job  j next job  ? help"
_TABLE_PAGES = {
    "o": operators.summary,
    "l": code.line_summary,
    "s": code.stack_summary,
    "r": job.process_summary,
}
PAGE_KEYS = (*_TABLE_PAGES, "f", "?")
STACK_PAGES = ("l", "s")
_HELP = """\
KEYS   o operators   l lines   s stacks   r ranks and workers   f findings
       The same key again, or Esc, comes back. q or Ctrl-C quits, not the job.
       Of several jobs, 1-9 opens one, j the next, and 0 their list.

ms/step   the training thread's wall time in one step; the rows add up to it
~line     shared out among the lines that the samples could have come from
in        the module, library function or function; < the workers' busiest line
of work   the workers' time, without their waits for a task or for a core
cost      the share of the job's time lost to tracing and to ptrace stops
lost      samples and windows that were dropped
sampled   CPU time of all threads; on a GPU job it is host time
self      without the operators called inside; total is with them
traced    exact calls and shapes, with --trace, in the traced windows only
(name)    time outside operators
wall      the training threads' time, waiting included, by your innermost line

All figures are since the start."""


@tells_files_apart
def page(report: Report, key: str, width: int, height: int) -> list[Text]:
    """Everything but the footer, in at most `height` lines where it can be done."""
    top: list[Text] = [sections.header(report, width), *sections.short_verdict(report, width), Text()]
    room = height - len(top)
    if key == "?":
        return [*top, Text(_HELP)]
    if key in _TABLE_PAGES:  # a line each goes to the headings and to the sum of the rest
        return top + summary_lines(_TABLE_PAGES[key](report, Layout("summary", top=max(room - 2, 1))), width)
    if key == "f":
        findings = [*map(wrapped, sections.verdict(report)), *sections.findings(report, width)]
        findings += sections.gpu_notes(report, width)
        return [top[0], *findings, Text(), *sections.source_notes(report, with_remedies=True)]
    if not report.processes:
        return [*top, line("waiting for the first samples...")]
    figures = sections.figures(report, width, Layout("summary"), most_gpus=max(room // 8, 2))
    lines = top + figures + [Text()] * bool(figures)
    for index, table in enumerate(screen_tables(report, height - len(lines))):
        lines += [Text()] * bool(index) + summary_lines(table, width)
    return lines


def jobs_page(report: Report, jobs: Mapping[JobKey, bool], width: int, height: int) -> list[Text]:
    top = [sections.header(report, width), *sections.down_nodes(report), Text()]
    return top + job_list(report, jobs, height - len(top))


def footer(report: Report, warning: str, height: int, keys: str = KEYS) -> list[Text]:
    notes = [line((warning, "bold red"))] * bool(warning)
    notes += sections.source_notes(report, with_remedies=False)[: max(height // 12, 1)]
    return [*notes, line((keys, "dim"))]
