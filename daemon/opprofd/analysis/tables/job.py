"""The views of the job as a whole: its ranks, threads, steps and sources."""

from opprofd.analysis.report import Report
from opprofd.analysis.report.fields import ratio
from opprofd.analysis.report.processes import ProcessRow
from opprofd.analysis.report.steps import TimelinePoint
from opprofd.analysis.tables.layout import Field, Layout
from opprofd.analysis.tables.model import Table
from opprofd.analysis.tables.wording import place, why_not_sampled

IDENTITY = (
    Field("rank", "id", "rank"),
    Field("host", "text", lambda row: row.host or None),
    Field("pid", "id", "pid"),
    Field("role", "text", "role"),
)
_PHASES = ("forward", "backward", "optimizer", "data", "communication")
_TURNS = 6
_NO_STEPS = (
    "No steps are known. Sampling estimates them when they are regular and take about 100 ms or more;"
    " `opprofd attach PID --trace` counts them. A trace file needs the profiler's step() calls."
)


def phase_share(process: ProcessRow, name: str) -> float | None:
    return sum(row.share for row in process.phases if row.name == name) if process.phases else None


def overview(report: Report, layout: Layout) -> list[Table]:
    summary = (
        Field("start", "text", "start"),
        Field("covered", "time", "duration_ms"),
        Field("processes", "count", lambda report: len(report.processes)),
        Field("steps", "count", "steps.count"),
        Field("step", "time", "steps.mean_ms"),
        Field("verdict", "text", "verdict.headline"),
    )
    findings = (
        Field("kind", "text", "kind"),
        Field("rank", "id", "rank"),
        Field("share", "share", "share"),
        Field("where", "text", lambda row: place(row.frame)),
        Field("message", "text", "message"),
        Field("advice", "text", "advice"),
    )
    found = [layout.table("Findings", report.findings, findings)] if report.findings else []
    return [layout.table("Overview", [report], summary), *found]


def ranks(report: Report, layout: Layout) -> list[Table]:
    def share_of(name: str) -> Field:
        return Field(name, "share", lambda row: phase_share(row, name))

    figures = (
        *IDENTITY,
        Field("covered", "time", "duration_ms", "total"),
        Field("steps", "count", "steps.count", "calls"),
        Field("step", "time", "steps.mean_ms", "avg"),
        Field("cores", "number", "cpu", "self"),
        Field("RSS", "bytes", "rss_bytes"),
        Field("name", "text", "name", "name"),
    )
    shares = tuple(map(share_of, _PHASES))
    if not layout.narrow:
        return [layout.table("Ranks and their processes", report.processes, (*figures, *shares))]
    trainers = [row for row in report.processes if row.phases and row.role == "trainer"]
    tables = [
        layout.table("Ranks and their processes", report.processes, figures),
        layout.table("Phases of each rank, sampled", trainers, (*IDENTITY[:3], *shares)),
    ]
    return tables if trainers else tables[:1]


def threads(report: Report, layout: Layout) -> list[Table]:
    fields = (
        Field("thread", "text", "name", "name"),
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


def steps(report: Report, layout: Layout) -> list[Table]:
    fields = (
        *IDENTITY[:3],
        Field("method", "text", "steps.method"),
        Field("steps", "count", "steps.count", "calls"),
        Field("traced", "count", "steps.traced"),
        Field("avg", "time", "steps.mean_ms", "avg"),
        Field("min", "time", "steps.min_ms", "min"),
        Field("max", "time", "steps.max_ms", "max"),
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
        tables.append(
            layout.table("Step time over the run", _turns(points) if layout.narrow else points, over_time)
        )
    return tables


def _turns(points: list[TimelinePoint]) -> list[TimelinePoint]:
    """A screenful: the first, the last, and those on both sides of the largest changes."""

    def change(index: int) -> float:
        before, after = points[index - 1].step_ms or 0, points[index].step_ms or 0
        return ratio(abs(after - before), max(after, before))

    largest = sorted(range(1, len(points)), key=change, reverse=True)[:_TURNS]
    evenly = range(0, len(points), len(points) // _TURNS + 1)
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
