"""The views of the job as a whole: its ranks, threads, steps and sources."""

from opprofd.analysis.report import Report
from opprofd.analysis.report.processes import ProcessRow
from opprofd.analysis.steps.summary import HOW_TO_COUNT, TimelinePoint
from opprofd.analysis.views.empty import why_not_sampled
from opprofd.analysis.views.fields import NAME, Field
from opprofd.analysis.views.layout import Layout
from opprofd.analysis.views.model import Table
from opprofd.analysis.window.stacks import Frame
from opprofd.common.units import ratio

IDENTITY = (
    Field("rank", "id", "rank"),
    Field("host", "text", lambda row: row.host or None),
    Field("pid", "id", "pid"),
    Field("role", "text", "role"),
)
_STEP = Field("step", "time", "steps.mean_ms", "avg", weight="steps.count")
_LEAST_PHASE = 0.02
_RSS = Field("RSS", "bytes", "rss_bytes", combine="last")
_PHASES = ("forward", "backward", "optimizer", "data", "communication", "evaluation", "compile")
_CHANGES = 6
_NO_STEPS = (
    f"No steps were counted. To count them, {HOW_TO_COUNT}. A trace file needs the profiler's step() calls."
)


def main_processes(report: Report) -> list[ProcessRow]:
    return [process for process in report.processes if process.role == "trainer"] or report.processes


def phase_share(process: ProcessRow, name: str) -> float | None:
    return sum(row.share for row in process.phases if row.name == name) if process.phases else None


def _exposed_share(process: ProcessRow) -> float | None:
    time = process.gpu_time
    if not (time and time.communication_ms):
        return None
    return ratio(time.exposed_communication_ms, time.busy_ms + time.idle_ms)


def _traced_gpu_ms(process: ProcessRow) -> float | None:
    return process.gpu_time.busy_ms + process.gpu_time.idle_ms if process.gpu_time else None


EXPOSED = Field("exposed comm", "share", _exposed_share, weight=_traced_gpu_ms)


def overview(report: Report, layout: Layout) -> list[Table]:
    summary = (
        Field("start", "text", "start"),
        Field("covered", "time", "duration_ms"),
        Field("processes", "count", lambda report: len(report.processes)),
        Field("unit", "text", "steps.unit"),
        Field("steps", "count", "steps.count"),
        Field("step", "time", "steps.mean_ms"),
        Field("verdict", "text", "verdict.headline"),
    )
    findings = (
        Field("kind", "text", "kind"),
        Field("rank", "id", "rank"),
        Field("share", "share", "share"),
        Field("where", "frame", "frame"),
        Field("message", "text", "message"),
        Field("advice", "text", "advice"),
    )
    found = [layout.table("Findings", report.findings, findings)] if report.findings else []
    return [layout.table("Overview", [report], summary), *found]


def ranks(report: Report, layout: Layout) -> list[Table]:
    def share_of(name: str) -> Field:
        return Field(name, "share", lambda row: phase_share(row, name), weight="duration_ms")

    figures = (
        *IDENTITY,
        Field("covered", "time", "duration_ms", "total"),
        Field("steps", "count", "steps.count", "calls"),
        _STEP,
        Field("cores", "number", "cpu", "self", weight="duration_ms"),
        _RSS,
        NAME._replace(combine="label"),
    )
    shares = tuple(map(share_of, _PHASES))
    if layout.medium != "terminal":
        return [layout.table("Ranks and their processes", report.processes, (*figures, *shares))]
    trainers = [row for row in report.processes if row.phases and row.role == "trainer"]
    tables = [
        layout.table("Ranks and their processes", report.processes, figures, usual_rows=None),
        layout.table("Phases of each rank, sampled", trainers, (*IDENTITY[:3], *shares), usual_rows=None),
    ]
    return tables if trainers else tables[:1]


def process_summary(report: Report, layout: Layout, rows: list[ProcessRow] | None = None) -> Table:
    def largest_phases(row: ProcessRow) -> str | None:
        phases = [one for one in row.phases[:3] if one.share >= _LEAST_PHASE and row.role == "trainer"]
        return ", ".join(f"{phase.name} {phase.share:.0%}" for phase in phases) or None

    phases = Field("phases", "text", largest_phases)
    fields = (*IDENTITY, Field("CPU", "share", "cpu"), _RSS, _STEP, EXPOSED, phases)
    return layout.table("Processes", report.processes if rows is None else rows, fields, usual_rows=None)


def rank_summary(report: Report, layout: Layout) -> Table:
    trainers = [process for process in report.processes if process.role == "trainer"]
    return process_summary(report, layout, trainers if len(trainers) > 1 else [])


def threads(report: Report, layout: Layout) -> list[Table]:
    fields = (
        Field("thread", "text", "name", "name", combine="label"),
        Field("host", "text", "host"),
        Field("pid", "id", "pid"),
        Field("tid", "id", "tid"),
        Field("CPU", "time", "cpu_ms", "total"),
        Field("waiting for a core", "time", "run_queue_ms"),
        Field("holds GIL", "share", "gil_share"),
    )
    note = "" if report.threads else why_not_sampled(report, "host", "CPU times of threads")
    if not report.threads and report.tracing:
        note += " `--view operators --per-thread` splits the traced operators by thread."
    return [layout.table("Threads", report.threads, fields, note)]


def _watched_line(process: ProcessRow) -> Frame | None:
    line = process.steps.frame if process.steps else None
    return Frame(line.function, line.file, line.line) if line else None


def steps(report: Report, layout: Layout) -> list[Table]:
    fields = (
        *IDENTITY[:3],
        Field("method", "text", "steps.method"),
        Field("steps", "count", "steps.count", "calls"),
        Field("traced", "count", "steps.traced"),
        Field("avg", "time", "steps.mean_ms", "avg"),
        Field("min", "time", "steps.min_ms", "min"),
        Field("max", "time", "steps.max_ms", "max"),
        Field("unit", "text", "steps.unit"),
        Field("counted at", "frame", _watched_line),
    )
    stepping = [row for row in report.processes if row.steps]
    tables = [layout.table("Steps", stepping, fields, "" if stepping else _NO_STEPS)]
    if report.steps and report.steps.timer:
        timer = report.steps.timer
        costs = [
            (f"{name}{unit}", spread)
            for name, unit in (("reader_cost", " (ms)"), ("batch_cost", " (ms)"), ("ips", " (steps/s)"))
            if (spread := getattr(timer, name))
        ]
        spreads = (
            Field("figure", "text", lambda cost: cost[0]),
            Field("avg", "number", lambda cost: cost[1].avg),
            Field("max", "number", lambda cost: cost[1].max),
            Field("min", "number", lambda cost: cost[1].min),
        )
        tables.append(layout.table("Timer of the slowest rank", costs, spreads))
    points = [point for point in report.timeline if point.step_ms is not None]
    if len(points) > 1:
        over_time = (
            Field("after", "time", "offset_ms"),
            Field("step", "time", "step_ms", "avg"),
            Field("GPU load", "share", "gpu_utilization"),
        )
        shown = _largest_changes(points) if layout.medium == "terminal" else points
        tables.append(layout.table("Step time over the run", shown, over_time))
    return tables


def _largest_changes(points: list[TimelinePoint]) -> list[TimelinePoint]:
    """A screenful: the first, the last, and those on both sides of the largest changes."""

    def change(index: int) -> float:
        before, after = points[index - 1].step_ms or 0, points[index].step_ms or 0
        return ratio(abs(after - before), max(after, before))

    largest = sorted(range(1, len(points)), key=change, reverse=True)[:_CHANGES]
    evenly = range(0, len(points), len(points) // _CHANGES + 1)
    return [points[i] for i in sorted({*evenly, len(points) - 1, *largest, *(i - 1 for i in largest)})]


def sources(report: Report, layout: Layout) -> list[Table]:
    fields = (
        Field("source", "text", "name", "name"),
        Field("host", "text", "host"),
        Field("pid", "id", "pid"),
        *(Field(name, "text", name) for name in ("state", "method")),
        *(Field(name, "count", name) for name in ("expected", "samples", "failed", "dropped")),
        *(Field(name, "text", name) for name in ("reason", "remedy")),
    )
    note = "" if report.sources else why_not_sampled(report, "", "source statuses")
    return [layout.table("Sources", report.sources, fields, note)]
