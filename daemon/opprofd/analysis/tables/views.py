"""The views by name. A new one is a function from a report to tables, and a line here."""

import re
from collections.abc import Callable

import msgspec

from opprofd.analysis.errors import UsageError
from opprofd.analysis.report import Report
from opprofd.analysis.tables import code, devices, job, operators
from opprofd.analysis.tables.layout import Layout, in_order, sort_key, unit_name
from opprofd.analysis.tables.model import Table

VIEWS: dict[str, Callable[[Report, Layout], list[Table]]] = {
    "overview": job.overview,
    "operators": operators.operators,
    "shapes": operators.shapes,
    "calls": operators.calls,
    "oneline": operators.oneline,
    "stacks": code.stacks,
    "lines": code.lines,
    "phases": code.phases,
    "ranges": code.ranges,
    "steps": job.steps,
    "threads": job.threads,
    "ranks": job.ranks,
    "kernels": devices.kernels,
    "gpu": devices.gpu,
    "communication": devices.communication,
    "memory": devices.memory,
    "sources": job.sources,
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
    report: Report, view: str, sort: str | None = None, unit: str | None = None, *, narrow: bool = False
) -> list[Table]:
    """One table or more, the main one first. An empty view is one table without rows, whose note says why.

    Without a unit, times are milliseconds. With `narrow`, wide tables are split to suit a terminal.
    """
    layout = Layout(sort_key(sort), unit_name(unit), narrow)
    tables = VIEWS[view_name(view)](report, layout)
    if layout.sort and not layout.has_sorted and tables[0].rows:
        how = "" if report.tracing else " Calls, their times and GPU time come from `--trace`."
        tables[0].note = f"Not sorted by {layout.sort}: this view has no such figures here.{how}"
    return tables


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
