"""The views of Python code: stacks, the user's own lines, phases and named ranges."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from opprofd.analysis.report import Report
from opprofd.analysis.report.fields import ratio
from opprofd.analysis.report.stacks import StackRow
from opprofd.analysis.report.traced import CallRow
from opprofd.analysis.tables.layout import Field, Layout
from opprofd.analysis.tables.model import Table
from opprofd.analysis.tables.wording import place, why_not_sampled, why_not_traced

RANGE_FIELDS = (
    Field("name", "text", "name", "name"),
    Field("calls", "count", "calls", "calls"),
    Field("total", "time", "total_ms", "total"),
    Field("avg", "time", "avg_ms", "avg"),
    Field("min", "time", "min_ms", "min"),
    Field("max", "time", "max_ms", "max"),
    Field("GPU", "time", "gpu_ms", "gpu"),
)
_WALL = (Field("wall", "time", "wall_ms", "total"), Field("share", "share", "share"))
_NEEDS_STACKS = "`opprofd attach PID` records them; PyTorch's own profiler needs with_stack=True."


class _Charged(NamedTuple):
    """The self time of the traced operators that have something in common."""

    key: Any
    calls: int
    self_ms: float
    share: float
    gpu_ms: float | None


_CHARGED = (
    Field("operator calls", "count", "calls", "calls"),
    Field("operator time", "time", "self_ms", "total"),
    Field("share", "share", "share"),
    Field("GPU", "time", "gpu_ms", "gpu"),
)


def _charged(report: Report, key_of: Callable[[CallRow], Hashable]) -> list[_Charged]:
    groups: dict[Hashable, list[CallRow]] = defaultdict(list)
    for call in report.calls:
        if key := key_of(call):
            groups[key].append(call)
    all_ms = sum(call.self_ms for call in report.calls)
    rows = []
    for key, calls in groups.items():
        self_ms = sum(call.self_ms for call in calls)
        gpu = [call.gpu_ms for call in calls if call.gpu_ms is not None]
        count = sum(call.calls for call in calls)
        rows.append(_Charged(key, count, self_ms, ratio(self_ms, all_ms), sum(gpu) if gpu else None))
    return sorted(rows, key=lambda row: -row.self_ms)


def _filled(report: Report, what: str, tables: list[Table]) -> list[Table]:
    """Those with rows, or else the first with the reason."""
    if not any(table.rows for table in tables):
        traced = why_not_traced(report, what, _NEEDS_STACKS)
        tables[0].note = why_not_sampled(report, "python", what) if report.sources else traced
    return [table for table in tables if table.rows] or tables[:1]


def stacks(report: Report, layout: Layout) -> list[Table]:
    def stack_text(frames: Any) -> str:
        return " > ".join(filter(None, map(place, frames)))

    thread_ms: dict[tuple[str, int, str], float] = defaultdict(float)
    for row in report.stacks:
        thread_ms[row.host, row.pid, row.thread] += row.wall_ms

    def share(row: StackRow) -> float:
        return ratio(row.wall_ms, thread_ms[row.host, row.pid, row.thread])

    fields = (
        _WALL[0],
        Field("of thread", "share", share),
        Field("CPU", "time", "cpu_ms", "self"),
        Field("pid", "id", "pid"),
        Field("rank", "id", "rank"),
        Field("thread", "text", "thread", "name"),
        Field("your line", "text", lambda row: place(row.user_frame)),
        Field("stack", "stack", lambda row: stack_text(row.frames)),
    )
    # Idle helper threads each stay in one stack, and would fill the top of a single table.
    training = [row for row in report.stacks if row.training]
    others = [row for row in report.stacks if not row.training]
    sampled = [("Python stacks of the training threads", training), ("Other threads", others)]
    if not (layout.narrow and training):
        sampled = [("Python stacks", report.stacks)]
    tables = [layout.table(f"{title}, sampled", rows, fields) for title, rows in sampled]
    if not report.stacks:
        traced_fields = (*_CHARGED, Field("stack", "stack", lambda row: stack_text(row.key)))
        tables.append(
            layout.table("Python stacks, traced", _charged(report, lambda c: c.frames), traced_fields)
        )
    return _filled(report, "Python stacks", tables)


def lines(report: Report, layout: Layout) -> list[Table]:
    def where(frame: str) -> tuple[Field, ...]:
        function = Field("function", "text", f"{frame}.function", "name")
        return function, Field("line", "id", f"{frame}.line"), Field("file", "text", f"{frame}.file")

    traced = _charged(report, lambda call: call.user_frame)
    tables = [
        layout.table("Your lines, sampled on the training threads", report.lines, (*_WALL, *where("frame"))),
        layout.table("Your lines, by their traced operators", traced, (*_CHARGED, *where("key"))),
    ]
    return _filled(report, "lines of your own code", tables)


def phases(report: Report, layout: Layout) -> list[Table]:
    traced = _charged(report, lambda call: call.phase)
    name = Field("phase", "text", "name", "name")
    tables = [
        layout.table("Phases of the training threads, sampled", report.phases, (name, *_WALL)),
        layout.table("Phases, by their traced operators", traced, (name._replace(read="key"), *_CHARGED)),
    ]
    return _filled(report, "phases", tables)


def ranges(report: Report, layout: Layout) -> list[Table]:
    how = "Mark code with torch.profiler.record_function or paddle.profiler.RecordEvent."
    note = "" if report.ranges else why_not_traced(report, "user ranges", how)
    return [layout.table("User ranges, traced", report.ranges, RANGE_FIELDS, note)]
