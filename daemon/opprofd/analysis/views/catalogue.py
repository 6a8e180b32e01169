"""The views by name. A new one is a function from a report to tables, and a line here."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

import msgspec

from opprofd.analysis.report import Report
from opprofd.analysis.views import breakdown, code, job, operators
from opprofd.analysis.views.fields import in_order
from opprofd.analysis.views.files import tells_files_apart
from opprofd.analysis.views.hardware import communication, devices, gpu_work, memory
from opprofd.analysis.views.layout import Layout, Medium, sort_key, unit_name
from opprofd.analysis.views.model import Table
from opprofd.common.errors import UsageError

_FEWEST_LINES = 5
"""Of a table on the screen: its heading, two rows, the sum of the rest and a gap."""


class View(NamedTuple):
    tables: Callable[[Report, Layout], list[Table]]
    """For `report --view` and CSV."""
    summary: Callable[[Report, Layout], Table] | None = None
    """Its table in the summary and on the live screen."""
    screen_weight: Callable[[Report], int] = lambda _: 2
    """Its part of the first screen's rows. With none, it is only in the summary."""
    page: Callable[[Report, Layout], Table] | Literal["folded"] | None = None
    """Its one table on the page, or else that all its tables are there. sections.js says which are in sight."""
    by_thread: Literal["sampled", "traced"] | None = None


def _operator_rows(report: Report) -> int:
    """The breakdown has the sampled operators already, but not their calls and shapes."""
    is_news = report.tracing or not any(row.operator for row in report.breakdown)
    return 2 if is_news and not report.gpu_breakdown else 0


def _gpu_rows(report: Report) -> int:
    return 10 if gpu_work.leads(report) else 1


def _summed_up(report: Report) -> list[View]:
    """The views that have a table in the summary. A GPU that is mostly busy comes before its host."""
    views = [view for view in VIEWS.values() if view.summary]
    return sorted(views, key=lambda view: view is not VIEWS["gpu"]) if gpu_work.leads(report) else views


VIEWS = {
    "overview": View(job.overview),
    "breakdown": View(breakdown.breakdown, breakdown.summary, lambda _: 5, page=breakdown.summary),
    "workers": View(breakdown.workers, breakdown.worker_summary, page=breakdown.worker_summary),
    "ranks": View(job.ranks, job.rank_summary, page="folded"),
    "gpu": View(devices.gpu, gpu_work.summary, _gpu_rows, page="folded"),
    "operators": View(
        operators.operators,
        operators.summary,
        _operator_rows,
        page=operators.with_details,
        by_thread="traced",
    ),
    "shapes": View(operators.shapes, by_thread="traced"),
    "calls": View(operators.calls, by_thread="traced"),
    "oneline": View(operators.oneline, by_thread="traced"),
    "kernels": View(devices.kernels, page="folded", by_thread="traced"),
    "communication": View(communication.communication, communication.summary, lambda _: 1, page="folded"),
    "memory": View(memory.memory, memory.summary, lambda report: 2 * bool(report.gpu_memory), page="folded"),
    "stacks": View(code.stacks, by_thread="sampled"),
    "lines": View(code.lines, page=code.line_summary, by_thread="sampled"),
    "phases": View(code.phases),
    "ranges": View(code.ranges, page="folded", by_thread="traced"),
    "steps": View(job.steps),
    "threads": View(job.threads, page="folded"),
    "sources": View(job.sources),
}
# Paddle's SummaryView names, and other words that come to mind.
_SPELLINGS = {
    "over": "overview",
    "summary": "overview",
    "op": "operators",
    "operatordetail": "shapes",
    "model": "phases",
    "device": "gpu",
    "distributed": "communication",
    "collective": "communication",
    "memorymanipulation": "kernels",
    "udf": "ranges",
    "user": "ranges",
    "userrange": "ranges",
    "userdefined": "ranges",
    "processe": "ranks",
    "timer": "steps",
}


def view_name(spelled: str, others: tuple[str, ...] = ()) -> str:
    """`others` are views that the caller draws by itself."""
    names = (*VIEWS, *others)
    known = {name.removesuffix("s"): name for name in names} | _SPELLINGS
    word = re.sub(r"[^a-z]", "", spelled.lower()).removeprefix("summaryview").removesuffix("view")
    if word.removesuffix("s") not in known:
        raise UsageError(f"--view: {spelled!r} is not a view", f"choose from {', '.join(names)}")
    return known[word.removesuffix("s")]


def table(
    report: Report,
    view: str,
    sort: str | None = None,
    unit: str | None = None,
    top: int | None = None,
    medium: Medium = "file",
) -> list[Table]:
    """One table or more, the main one first. An empty view is one table without rows, whose note says why."""
    layout = Layout(medium, sort_key(sort), unit_name(unit), top)
    tables = tells_files_apart(VIEWS[view_name(view)].tables)(report, layout)
    if layout.sort and not layout.has_sorted and tables[0].rows:
        how = "" if report.tracing else " Calls, their times and GPU time come from `--trace`."
        tables[0].note = f"Not sorted by {layout.sort}: this view has no such figures here.{how}"
    return tables


@tells_files_apart
def summary_tables(report: Report, layout: Layout) -> list[Table]:
    tables = (view.summary(report, layout) for view in _summed_up(report) if view.summary)
    return [table for table in tables if table.rows]


@tells_files_apart
def screen_tables(report: Report, height: int) -> list[Table]:
    """The summary's tables in that many lines, their headings and the gaps between them included."""
    weights = {view.summary: view.screen_weight(report) for view in _summed_up(report) if view.summary}
    builders = {build: weight for build, weight in weights.items() if weight}
    sizes = {build: size for build in builders if (size := build(report, Layout("summary", top=0)).all_rows)}
    while len(sizes) > 1 and height + 1 < _FEWEST_LINES * len(sizes):
        sizes.popitem()
    # Rows are dealt out in turn, so what a short table cannot use goes to the others.
    turns = [
        (max(row - 1, 0) / builders[build], build)
        for build in sizes
        for row in range(min(sizes[build], height))
    ]
    turns.sort(key=lambda turn: turn[0])
    dealt = Counter(build for _, build in turns[: max(height + 1 - 2 * len(sizes), 0)])
    return [build(report, Layout("summary", top=max(dealt[build] - 1, 1))) for build in sizes]


def tables_on_page(report: Report, layout: Layout) -> Iterator[tuple[str, Table]]:
    """Those with rows, each with its view's name."""
    for name, view in VIEWS.items():
        if view.page:
            own = replace(layout)  # a view may change its sort
            if view.page == "folded":
                tables = view.tables(report, own)
            else:
                tables = [msgspec.structs.replace(view.page(report, own), name=name)]
            yield from ((name, table) for table in tables if table.rows)


def sorted_report(report: Report, sort: str | None) -> Report:
    """A copy whose lists are in the order of their views."""
    key = sort_key(sort)
    orders = {
        "operators": (operators.OPERATOR_FIELDS, key),
        "calls": (operators.CALL_FIELDS, key),
        "ranges": (code.RANGE_FIELDS, key),
        "collectives": (code.RANGE_FIELDS, key),
        "kernels": (devices.KERNEL_FIELDS, devices.AS_GPU_KEY.get(key or "", key)),
    }
    lists = {name: in_order(getattr(report, name), *order) for name, order in orders.items()}
    return msgspec.structs.replace(report, **{name: rows for name, rows in lists.items() if rows})
