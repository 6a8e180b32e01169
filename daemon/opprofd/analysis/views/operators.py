"""The views of operators: by name, by input shapes, by call site, and a line for each."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

from msgspec.structs import astuple

from opprofd.analysis.report import Report
from opprofd.analysis.report.operators import OperatorRow, SampledTime, largest_first
from opprofd.analysis.report.traced import CallRow
from opprofd.analysis.views.calls import CallGroup, grouped
from opprofd.analysis.views.empty import why_not_sampled, why_not_traced
from opprofd.analysis.views.fields import AVG, CALLS, GPU, MAX, MIN, SELF, SELF_SHARE, TOTAL, Field, in_order
from opprofd.analysis.views.layout import Layout
from opprofd.analysis.views.model import Table
from opprofd.analysis.window.stacks import Frame
from opprofd.analysis.window.wording import dtypes_text, file_and_line, place, shapes_text
from opprofd.common.grouping import group_by, sum_by_key
from opprofd.common.units import ratio

_MOST_SITES = 200
_NAME = Field("operator", "text", "name", "name")
_SAMPLED = (
    *(field.within("sampled") for field in (SELF, SELF_SHARE, TOTAL)),
    Field("samples", "count", "sampled.samples"),
)
_CALLS = CALLS.within("traced")
_TRACED = tuple(field.within("traced") for field in (SELF, SELF_SHARE, TOTAL, AVG, MIN, MAX))
_GPU = (
    GPU.within("traced"),
    *(Field(f"GPU {name}", "time", f"traced.gpu_{name}_ms", f"gpu_{name}") for name in ("avg", "min", "max")),
)
OPERATOR_FIELDS = (
    _NAME,
    *(field._replace(group="sampled") for field in _SAMPLED[:3]),
    _SAMPLED[3],
    _CALLS,
    *(field._replace(group="traced") for field in _TRACED),
    *_GPU,
)


def _caller(call: CallRow) -> Frame | None:
    return call.user_frame or next(reversed(call.frames), None)


_CALL_TIMES = (CALLS, SELF, TOTAL, AVG, MIN, MAX, GPU)
_OPERATOR = Field("operator", "text", "operator", "name")
_SHAPES = Field("shapes", "text", lambda call: shapes_text(call.shapes))
_DTYPES = Field("dtypes", "text", lambda call: dtypes_text(call.dtypes))
_SITE = (
    Field("called from", "frame", _caller),
    Field("phase", "text", "phase"),
    Field("module", "text", "module"),
)
CALL_FIELDS = (_OPERATOR, *_CALL_TIMES, *_SITE, _SHAPES)
_KERNEL_FIELDS = (
    Field("kernel", "text", lambda row: row[0]),
    CALLS._replace(read=lambda row: row[1][0]),
    GPU._replace(read=lambda row: row[1][1]),
)


def _calls_per_step(name: str, steps: int) -> Field:
    return Field(name, "number", lambda row: row.traced.calls / steps if row.traced and steps else None)


def _by_package(rows: list[OperatorRow]) -> list[OperatorRow]:
    """People know `PIL`, and not `_imaging`. A package's shared objects share a row."""
    named = [row for row in rows if not row.package]
    for package, own in group_by((row for row in rows if row.package), lambda row: row.package).items():
        times = [astuple(row.sampled) for row in own if row.sampled]
        if times:
            named.append(
                OperatorRow(f"(in {package})", SampledTime(*map(sum, zip(*times, strict=True))), None)
            )
    return sorted(named, key=largest_first) if any(row.package for row in rows) else rows


def operators(report: Report, layout: Layout) -> list[Table]:
    rows = report.operators if layout.medium == "file" else _by_package(report.operators)
    if not rows:
        unsampled = why_not_sampled(report, "native", "operators")
        why = why_not_traced(report, "operators") if report.tracing else unsampled
        return [layout.table("Operators", rows, OPERATOR_FIELDS, why)]
    if layout.medium != "terminal":
        note = "Sampled time is CPU time over the whole run. Traced figures are of the traced windows alone."
        return [layout.table("Operators", rows, OPERATOR_FIELDS, note)]
    traced = in_order([row for row in rows if row.traced], _TRACED, "self") or []
    on_gpu = in_order([row for row in traced if _GPU[0].of(row) is not None], _GPU, "gpu") or []
    gpu_ms = sum(row.traced.gpu_ms or 0 for row in on_gpu if row.traced)
    gpu_share = Field("share", "share", lambda row: ratio(row.traced.gpu_ms, gpu_ms))
    steps = report.tracing.steps if report.tracing else 0
    traced_title = f"Operators, traced{f' in {steps} step(s)' if steps else ''}"
    tables = [
        layout.table("Operators, sampled CPU time", [row for row in rows if row.sampled], (_NAME, *_SAMPLED)),
        layout.table(traced_title, traced, (_NAME, _CALLS, _calls_per_step("/step", steps), *_TRACED)),
        layout.table("Operators, traced GPU time", on_gpu, (_NAME, _CALLS, _GPU[0], gpu_share, *_GPU[1:])),
    ]
    if layout.sort and layout.sort.startswith("gpu") and on_gpu:
        return tables[2:]
    if layout.sort in ("calls", "avg", "min", "max") and traced:  # which samples do not have
        tables = tables[1:]
    return [table for table in tables if table.rows]


def summary(report: Report, layout: Layout) -> Table:
    """The sampled times if there are any, and beside them what only tracing gives."""
    method = "sampled" if any(row.sampled for row in report.operators) else "traced"
    group = "sampled host" if method == "sampled" and report.gpus else method
    fields = [_NAME, SELF.within(method, group), SELF_SHARE.within(method)]
    if not report.tracing or method == "traced":
        fields.append(TOTAL.within(method))
    if report.tracing:
        count = _calls_per_step("calls/step", report.tracing.steps) if report.tracing.steps else _CALLS
        calls = group_by(report.calls, lambda call: call.operator)

        def shapes(row: OperatorRow) -> str | None:
            return _first_of(shapes_text(list(filter(None, call.shapes))) for call in calls[row.name])

        def sites(row: OperatorRow) -> str | None:
            return _first_of(file_and_line(call.user_frame) for call in calls[row.name] if call.user_frame)

        fields += [count._replace(group="traced" if method == "sampled" else ""), _GPU[0]]
        fields += [Field("shapes", "text", shapes), Field("called from", "text", sites)]
    return layout.table("Operators", _by_package(report.operators), fields, usual_rows=11)


def _first_of(texts: Iterable[str | None]) -> str | None:
    distinct = list(dict.fromkeys(filter(None, texts)))
    return f"{distinct[0]} +{len(distinct) - 1}" if distinct[1:] else "".join(distinct) or None


def with_details(report: Report, layout: Layout) -> Table:
    """Each row opens into its calls, by inputs and place, and its kernels."""
    fields = (
        _NAME,
        *(field.within("sampled", "sampled") for field in (SELF_SHARE, SELF, TOTAL)),
        *(field.within("traced", "traced") for field in (SELF_SHARE, CALLS, SELF, TOTAL, AVG, MAX, GPU)),
    )
    note = "Sampled CPU time, over all threads."
    if report.calls or report.kernels:
        note = "Open a row for its shapes and call sites. Traced times cover the traced steps only."
    rows = _by_package(report.operators)
    table = layout.table("Operators", rows, fields, note)
    calls = group_by(report.calls, lambda call: call.operator)
    kernels: dict[str, dict[str, tuple[int, float]]] = defaultdict(dict)
    for kernel in report.kernels:
        for launcher in kernel.launchers:
            count, gpu_ms = kernels[launcher.operator].get(kernel.name, (0, 0.0))
            kernels[launcher.operator][kernel.name] = count + launcher.calls, gpu_ms + launcher.gpu_ms
    table.details = [_details(calls[row.name], kernels[row.name], layout) for row in rows[: layout.top]]
    return table


def _details(calls: list[CallRow], kernels: dict[str, tuple[int, float]], layout: Layout) -> list[Table]:
    sites, site_fields = grouped((_SHAPES, _DTYPES, *_SITE), calls)
    times = CALLS, TOTAL, AVG, GPU
    tables = (
        replace(layout, sort="total", top=_MOST_SITES).table("Sites", sites, (*site_fields, *times)),
        replace(layout, sort="gpu", top=None).table("Kernels", list(kernels.items()), _KERNEL_FIELDS),
    )
    return [table for table in tables if table.rows]


def shapes(report: Report, layout: Layout) -> list[Table]:
    calls = report.calls if any(call.shapes for call in report.calls) else []
    rows, (operator, dims, dtypes) = grouped((_OPERATOR, _SHAPES, _DTYPES), calls)
    fields = (operator, dims, *_CALL_TIMES, dtypes, Field("called from", "text", _main_site))
    how = "`opprofd attach PID --trace` records them; PyTorch's own profiler needs record_shapes=True."
    note = "" if rows else why_not_traced(report, "input shapes", how)
    return [layout.table("Operators by input shapes, traced", rows, fields, note)]


def _main_site(group: CallGroup) -> str | None:
    times = ((call.user_frame, round(call.total_ms * 1e6)) for call in group.members)
    sites = Counter(sum_by_key((place(frame), total_ns) for frame, total_ns in times if frame))
    return sites.most_common(1)[0][0] + f" (+{len(sites) - 1})" * (len(sites) > 1) if sites else None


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
    return [layout.table("", lines, [Field("line", "text", str)], note, usual_rows=None)]


def _six_digits(value: float) -> str:
    """Never with an exponent."""
    text = f"{value:.6g}"
    return text if "e" not in text else f"{value:.0f}" if value > 1 else f"{value:.9f}".rstrip("0")
