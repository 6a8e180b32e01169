"""The views of operators: by name, by input shapes, by call site, and a line for each."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from opprofd.analysis.report import Report
from opprofd.analysis.report.fields import ratio
from opprofd.analysis.report.traced import CallRow
from opprofd.analysis.tables.layout import Field, Layout, in_order
from opprofd.analysis.tables.model import Column, Table
from opprofd.analysis.tables.wording import dtypes_text, place, shapes_text, why_not_sampled, why_not_traced

_NAME = Field("operator", "text", "name", "name")
_SAMPLED = (
    Field("self", "time", "sampled.self_ms", "self"),
    Field("share", "share", "sampled.share"),
    Field("total", "time", "sampled.total_ms", "total"),
    Field("samples", "count", "sampled.samples"),
)
_CALLS = Field("calls", "count", "traced.calls", "calls")
_TRACED = (
    Field("self", "time", "traced.self_ms", "self"),
    Field("share", "share", "traced.share"),
    Field("total", "time", "traced.total_ms", "total"),
    Field("avg", "time", "traced.avg_ms", "avg"),
    Field("min", "time", "traced.min_ms", "min"),
    Field("max", "time", "traced.max_ms", "max"),
)
_GPU = (
    Field("GPU", "time", "traced.gpu_ms", "gpu"),
    Field("GPU avg", "time", "traced.gpu_avg_ms", "gpu_avg"),
    Field("GPU min", "time", "traced.gpu_min_ms", "gpu_min"),
    Field("GPU max", "time", "traced.gpu_max_ms", "gpu_max"),
)
OPERATOR_FIELDS = (
    _NAME,
    *(field._replace(name=f"sampled {field.name}") for field in _SAMPLED[:3]),
    _SAMPLED[3],
    _CALLS,
    *(field._replace(name=f"traced {field.name}") for field in _TRACED),
    *_GPU,
)

_CALL_TIMES = (
    Field("calls", "count", "calls", "calls"),
    Field("self", "time", "self_ms", "self"),
    Field("total", "time", "total_ms", "total"),
    Field("avg", "time", lambda row: ratio(row.total_ms, row.calls), "avg"),
    Field("min", "time", "min_ms", "min"),
    Field("max", "time", "max_ms", "max"),
    Field("GPU", "time", "gpu_ms", "gpu"),
)
CALL_FIELDS = (
    Field("operator", "text", "operator", "name"),
    *_CALL_TIMES,
    Field("called from", "text", lambda row: place(row.user_frame or next(reversed(row.frames), None))),
    Field("phase", "text", "phase"),
    Field("module", "text", "module"),
    Field("shapes", "text", lambda row: shapes_text(row.shapes)),
)


def operators(report: Report, layout: Layout) -> list[Table]:
    rows = report.operators
    if not rows:
        why = (
            why_not_traced(report, "operators")
            if report.tracing
            else why_not_sampled(report, "native", "operators")
        )
        return [layout.table("Operators", rows, OPERATOR_FIELDS, why)]
    if not layout.narrow:
        note = "Sampled time is CPU time over the whole run. Traced figures are of the traced windows alone."
        return [layout.table("Operators", rows, OPERATOR_FIELDS, note)]
    traced = in_order([row for row in rows if row.traced], _TRACED, "self") or []
    on_gpu = in_order([row for row in traced if _GPU[0].of(row) is not None], _GPU, "gpu") or []
    gpu_ms = sum(row.traced.gpu_ms or 0 for row in on_gpu if row.traced)
    gpu_share = Field("share", "share", lambda row: ratio(row.traced.gpu_ms, gpu_ms))
    steps = report.tracing.steps if report.tracing else 0
    per_step = Field("/step", "number", lambda row: row.traced.calls / steps if steps else None)
    tables = [
        layout.table("Operators, sampled CPU time", [row for row in rows if row.sampled], (_NAME, *_SAMPLED)),
        layout.table(
            f"Operators, traced{f' in {steps} step(s)' if steps else ''}",
            traced,
            (_NAME, _CALLS, per_step, *_TRACED),
        ),
        layout.table("Operators, traced GPU time", on_gpu, (_NAME, _CALLS, _GPU[0], gpu_share, *_GPU[1:])),
    ]
    if layout.sort and layout.sort.startswith("gpu") and on_gpu:
        return tables[2:]
    if layout.sort in ("calls", "avg", "min", "max") and traced:  # which samples do not have
        tables = tables[1:]
    return [table for table in tables if table.rows]


class _ShapeRow(NamedTuple):
    operator: str
    shapes: str | None
    dtypes: str | None
    calls: int
    self_ms: float
    total_ms: float
    min_ms: float
    max_ms: float
    gpu_ms: float | None
    called_from: str | None


def shapes(report: Report, layout: Layout) -> list[Table]:
    groups: dict[tuple[str, str | None, str | None], list[CallRow]] = defaultdict(list)
    for call in report.calls if any(call.shapes for call in report.calls) else ():
        groups[call.operator, shapes_text(call.shapes), dtypes_text(call.dtypes)].append(call)
    rows = sorted((_shape_row(key, calls) for key, calls in groups.items()), key=lambda row: -row.self_ms)
    fields = (
        Field("operator", "text", "operator", "name"),
        Field("shapes", "text", "shapes"),
        *_CALL_TIMES,
        Field("dtypes", "text", "dtypes"),
        Field("called from", "text", "called_from"),
    )
    how = "`opprofd attach PID --trace` records them; PyTorch's own profiler needs record_shapes=True."
    note = "" if rows else why_not_traced(report, "input shapes", how)
    return [layout.table("Operators by input shapes, traced", rows, fields, note)]


def _shape_row(key: tuple[str, str | None, str | None], calls: Sequence[CallRow]) -> _ShapeRow:
    gpu = [call.gpu_ms for call in calls if call.gpu_ms is not None]
    sites: Counter[str] = Counter()
    for call in calls:
        if site := place(call.user_frame):
            sites[site] += round(call.total_ms * 1e6)
    more = f" (+{len(sites) - 1})" if len(sites) > 1 else ""
    return _ShapeRow(
        *key,
        calls=sum(call.calls for call in calls),
        self_ms=sum(call.self_ms for call in calls),
        total_ms=sum(call.total_ms for call in calls),
        min_ms=min(call.min_ms for call in calls),
        max_ms=max(call.max_ms for call in calls),
        gpu_ms=sum(gpu) if gpu else None,
        called_from=sites.most_common(1)[0][0] + more if sites else None,
    )


def calls(report: Report, layout: Layout) -> list[Table]:
    note = "" if report.calls else why_not_traced(report, "operator calls")
    return [layout.table("Operators by call site, traced", report.calls, CALL_FIELDS, note)]


def oneline(report: Report, layout: Layout) -> list[Table]:
    """Scripts parse this form, so it has no heading and is in milliseconds whatever the unit."""
    fields = (_NAME, _CALLS, *_TRACED, *_GPU)
    rows = in_order([row for row in report.operators if row.traced], fields, "total") or []
    ordered = in_order(rows, fields, layout.sort)
    layout.has_sorted = ordered is not None
    times = [(row.name, row.traced) for row in ordered or rows if row.traced]
    summed_ms = sum(time.total_ms for _, time in times)
    lines = [
        f"Operator[{name}]: totalExec: {_six_digits(time.total_ms)} ms"
        f" Ratio[totalExec/total_time]: {_six_digits(100 * ratio(time.total_ms, summed_ms))} %"
        f" aveExec[ms]: {_six_digits(time.avg_ms)} Num Execs: {time.calls}"
        for name, time in times
    ]
    note = "" if lines else why_not_traced(report, "operator calls")
    return [Table("", [Column("line")], [(line,) for line in lines], note)]


def _six_digits(value: float) -> str:
    """Never with an exponent."""
    text = f"{value:.6g}"
    return text if "e" not in text else f"{value:.0f}" if value > 1 else f"{value:.9f}".rstrip("0")
