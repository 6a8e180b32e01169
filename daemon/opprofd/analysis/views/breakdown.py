"""The views of the breakdown: where one trainer's step goes, and what its workers do meanwhile."""

import math
from typing import NamedTuple

from opprofd.analysis.breakdown import activities
from opprofd.analysis.breakdown.wording import activity_text
from opprofd.analysis.classify.rules import Phase
from opprofd.analysis.report import Report
from opprofd.analysis.report.breakdown import BreakdownRow
from opprofd.analysis.report.processes import ProcessRow
from opprofd.analysis.views.empty import why_not_sampled
from opprofd.analysis.views.fields import SHARE, Field
from opprofd.analysis.views.job import IDENTITY, main_processes
from opprofd.analysis.views.layout import PER_MS, Layout
from opprofd.analysis.views.model import Table
from opprofd.analysis.window.stacks import Frame
from opprofd.analysis.window.wording import counted, file_and_line
from opprofd.common.grouping import group_by, sum_by_key
from opprofd.common.units import ratio

VISIBLE = 0.0005
"""A smaller share would be written as zero."""
_ESTIMATED = 0.05
"""A row is marked if more of its time than this was shared out to its line."""
WAITS_MORE = 0.1
"""The first rank is shown unless another waits this much less, so that noise does not change the rank."""
_WORTH_SAYING = 0.05
_NOT_WORK = (activities.DATA, activities.CORE)
_WALL = Field("wall", "time", "wall_ms", "total", additive=True)


class _Part(NamedTuple):
    """The rows that a person would take for one."""

    what: str
    frame: Frame | None
    inside: str | None
    phase: str | None
    wall_ms: float
    share: float
    estimated: bool
    waits_for_data: bool


def shown_process(report: Report) -> ProcessRow | None:
    """Of several ranks: the one that a finding blames, or else the one that the others wait for."""
    trainers = main_processes(report)
    if len(trainers) < 2:
        return next(iter(trainers), None)
    for finding in report.findings[:1]:
        blamed = (one for one in trainers if (one.pid, one.rank) == (finding.pid, finding.rank))
        if process := next(blamed, None):
            return process
    waits = sum_by_key(
        ((row.host, row.pid), row.share * (row.activity == activities.COLLECTIVE)) for row in report.breakdown
    )
    measured = [one for one in trainers if (one.host, one.pid) in waits] or trainers
    least = min(waits[one.host, one.pid] for one in measured)
    return next(one for one in measured if waits[one.host, one.pid] <= least + WAITS_MORE)


def whose(report: Report, process: ProcessRow) -> str:
    """Empty where there is only one."""
    others = [one for one in main_processes(report) if one is not process]
    if not others:
        return ""
    has_own_rank = process.rank is not None and all(one.rank != process.rank for one in others)
    return f"rank {process.rank}" if has_own_rank else f"pid {process.pid}"


def _own_rows(report: Report, process: ProcessRow) -> list[BreakdownRow]:
    return [row for row in report.breakdown if (row.host, row.pid) == (process.host, process.pid)]


def _worker_rows(report: Report, process: ProcessRow) -> list[BreakdownRow]:
    rows = [row for row in report.breakdown if row.role == "worker" and process.role != "worker"]
    if not whose(report, process):
        return rows
    parents = {one.pid: one.parent_pid for one in report.processes if one.host == process.host}

    def is_own(row: BreakdownRow) -> bool:
        return parents.get(row.pid) == process.pid or (row.rank is not None and row.rank == process.rank)

    return [row for row in rows if row.host == process.host and is_own(row)]


def is_idle(row: BreakdownRow) -> bool:
    return row.role == "worker" and row.activity == activities.DATA and not row.frame


def row_text(row: BreakdownRow) -> str:
    return "waiting for a task" if is_idle(row) else activity_text(row)


def _parts(rows: list[BreakdownRow]) -> list[_Part]:
    all_ms, parts = sum(row.wall_ms for row in rows), []
    groups = group_by(rows, lambda row: (row_text(row), row.frame, row.module or row.within))
    for key, same in groups.items():
        wall_ms, phases = sum(row.wall_ms for row in same), {row.phase for row in same}
        phase = phases.pop() if len(phases) == 1 else None
        estimated = sum(row.wall_ms for row in same if row.estimated) > _ESTIMATED * wall_ms
        is_data = same[0].activity == activities.DATA
        parts.append(_Part(*key, phase, wall_ms, ratio(wall_ms, all_ms), estimated, is_data))
    return sorted(parts, key=lambda part: (-part.wall_ms, part.what))


def per_step_field(step_ms: float | None, layout: Layout) -> Field | None:
    """With the decimals that give the whole step four digits."""
    if not step_ms:
        return None
    unit = layout.unit or "ms"
    step = step_ms * PER_MS[unit]
    decimals = max(3 - math.floor(math.log10(step)), 0)
    field = Field(f"{unit}/step", "number", lambda row: row.share * step, "avg", additive=True)
    return field._replace(decimals=decimals, combine="per_step")


def _table(
    title: str,
    heading: str,
    parts: list[_Part],
    per_step: Field | None,
    layout: Layout,
    usual_rows: int,
    source: str = "",
    share: Field = SHARE,
) -> Table:
    """`source` is the line that makes the data."""

    def inside(part: _Part) -> str | None:
        if part.waits_for_data and source:
            return f"< {source}"
        function = part.frame.function if part.frame and part.frame.function != "<module>" else None
        return part.inside or function or ("backward pass" if part.phase == Phase.BACKWARD else None)

    def marked_line(part: _Part) -> str | None:
        return "~" * part.estimated + file_and_line(part.frame) if part.frame else None

    top = layout.top if layout.top is not None or layout.medium == "page" else usual_rows
    if layout.medium == "summary":
        visible = [part for part in parts if part.share >= VISIBLE]
        if sum(part.share for part in parts[len(visible) :]) < VISIBLE:
            parts = visible
        layout = Layout("summary", unit=layout.unit, top=(top := min(top or 0, len(visible))))
        is_marked = any(part.estimated and part.frame for part in parts[: top + (top == len(parts) - 1)])
        line: tuple[Field, ...] = (Field("line (~ estimated)" if is_marked else "line", "text", marked_line),)
    else:
        marker = Field("line is", "text", lambda part: "estimated" if part.estimated and part.frame else None)
        line = Field("line", "line", "frame"), marker._replace(combine="label")
    fields = (
        Field(heading if layout.medium == "summary" else "activity", "text", "what", "name"),
        *([per_step] if per_step else []),
        share,
        *([] if layout.medium == "summary" else [_WALL]),
        Field("phase", "text", "phase", combine="label"),
        *line,
        Field("in", "text", inside, combine="label"),
    )
    table = layout.table(title, parts, fields, identity=lambda part: part.inside)
    table.scope = "shown"
    table.optional_columns = ["phase"] + ["wall"] * (layout.medium == "terminal")
    return table


def _on_gpu(report: Report) -> bool:
    return bool(report.gpus or report.gpu_time) or any(
        row.activity == activities.GPU for row in report.breakdown
    )


def _step_table(report: Report, process: ProcessRow, layout: Layout) -> Table:
    per_step = per_step_field(process.steps.ms_a_step() if process.steps else None, layout)
    name = whose(report, process)
    title = f"Where {'a step' if per_step else 'the time'}{f' of {name}' * bool(name)} goes"
    heading = f"on {name}" if name else "on the host" if _on_gpu(report) else title.lower()
    working = sum_by_key(
        (row.frame, row.wall_ms)
        for row in _worker_rows(report, process)
        if row.frame and row.activity != activities.DATA
    )
    source = file_and_line(max(working, key=working.__getitem__)) if working else ""
    return _table(title, heading, _parts(_own_rows(report, process)), per_step, layout, 12, source)


def _worker_table(report: Report, process: ProcessRow, layout: Layout) -> Table:
    name = whose(report, process)
    rows = _worker_rows(report, process)
    workers = counted(len({row.pid for row in rows}), "worker")
    title = f"Where the time of {workers if rows else 'workers'}{f' of {name}' * bool(name)} goes"
    parts, heading = _parts(rows), f"in {'its ' * bool(name)}{workers}"
    if layout.medium == "summary":  # where there is room for only a few rows, the lines must be among them
        idle = sum(part.share for part in parts if part.waits_for_data and not part.frame)
        heading += f" ({idle:.0%} idle)" * (idle >= _WORTH_SAYING)
        parts = _parts([row for row in rows if row.frame or row.activity not in _NOT_WORK])
        return _table(title, heading, parts, None, layout, 5, share=SHARE._replace(name="of work"))
    return _table(title, heading, parts, None, layout, 5)


def summary(report: Report, layout: Layout) -> Table:
    process = shown_process(report)
    if process is None:
        return layout.table("Breakdown", [], ())
    table = _step_table(report, process, layout)
    table.note = "Sampled wall time of the training thread. Every moment is in one row."
    return table


def worker_summary(report: Report, layout: Layout) -> Table:
    process = shown_process(report)
    return _worker_table(report, process, layout) if process else layout.table("Workers", [], ())


def workers(report: Report, layout: Layout) -> list[Table]:
    table = worker_summary(report, layout)
    table.note = (
        "" if table.rows else "No worker was sampled. `opprofd attach PID` follows those that a job has."
    )
    return [table]


def breakdown(report: Report, layout: Layout) -> list[Table]:
    """A file gets the report's own rows, of every process."""
    if not report.breakdown:
        return [layout.table("Breakdown", [], (), why_not_sampled(report, "python", "samples of the step"))]
    if layout.medium != "file":
        tables = summary(report, layout), worker_summary(report, layout)
        if len(main_processes(report)) > 1:
            tables[0].note += " --rank N shows another rank."
        return [table for table in tables if table.rows]
    fields = (
        *IDENTITY,
        *(Field(name, "text", name) for name in ("phase", "activity")),
        Field("operator", "text", "operator", "name"),
        Field("function", "text", "frame.function"),
        Field("file", "text", "frame.file"),
        Field("line", "id", "frame.line"),
        _WALL,
        SHARE,
        Field("step", "time", "step_ms", "avg"),
        *(Field(name, "text", name) for name in ("module", "within", "package", "waits_for", "state")),
        Field("estimated", "count", lambda row: int(row.estimated)),
    )
    return [layout.table("Breakdown", report.breakdown, fields)]
