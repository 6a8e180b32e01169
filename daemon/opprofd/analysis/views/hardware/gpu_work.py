"""The views of what one trainer's GPU does: its time by operator, module and line, and what could be faster."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from opprofd.analysis.breakdown import limit
from opprofd.analysis.breakdown.rows import like_modules
from opprofd.analysis.classify import gpu_work
from opprofd.analysis.classify.rules import Phase
from opprofd.analysis.classify.user_code import user_frame
from opprofd.analysis.report import Report
from opprofd.analysis.report.gpu_breakdown import GpuBreakdownRow, SynchronizationRow
from opprofd.analysis.views.breakdown import VISIBLE, per_step_field, shown_process, whose
from opprofd.analysis.views.fields import CALLS, GPU, SHARE, Field
from opprofd.analysis.views.job import IDENTITY
from opprofd.analysis.views.layout import Layout
from opprofd.analysis.views.model import Table
from opprofd.analysis.window.stacks import Frame
from opprofd.analysis.window.wording import file_and_line
from opprofd.common.grouping import group_by, sum_by_key
from opprofd.common.units import format_share, ratio

WORTH_A_NOTE = 0.05
"""Of the devices' time."""
_ABOUT = "Every moment is in one row. Idle time is at the host's line, and tracing adds to it."
_MODEL_NAME = re.compile(r"\A\w+\.(?=[^\d*])")  # an index alone would say nothing
_LINE = Field("line", "line", "frame")
_Row = TypeVar("_Row", GpuBreakdownRow, SynchronizationRow)


class _GpuPart(NamedTuple):
    """The rows that a person would take for one."""

    what: str
    frame: Frame | None
    module: str | None
    wall_ms: float
    share: float
    tflops: float | None
    peak_share: float | None
    precision: str | None
    rated_ns: float
    """For how long the kernels ran of which the speed is known."""


class _Copies(NamedTuple):
    name: str
    frame: Frame | None
    calls: int
    gpu_ms: float


def _shown(report: Report, rows: Sequence[_Row]) -> list[_Row]:
    """Those of the process whose step is shown."""
    process = shown_process(report) if rows else None
    return [row for row in rows if process and (row.host, row.pid) == (process.host, process.pid)]


def leads(report: Report) -> bool:
    """Whether it comes before its host. A GPU that is the limit may idle more in the traced windows."""
    busy = sum(row.share for row in _shown(report, report.gpu_breakdown) if row.activity != gpu_work.IDLE)
    return busy >= 0.5 or (busy > 0 and report.limit is not None and report.limit.by == limit.GPU)


def row_text(row: GpuBreakdownRow) -> str:
    if row.activity == gpu_work.IDLE:
        return "idle" if row.phase == Phase.OTHER else f"idle, host in {row.phase}"
    return "exposed communication" if row.activity == gpu_work.COMMUNICATION else row.operator or row.activity


def _part(rows: list[GpuBreakdownRow], all_ms: float) -> _GpuPart:
    first, wall_ms = rows[0], sum(row.wall_ms for row in rows)
    module = first.module
    if module and any(row.module != module for row in rows):
        module = like_modules(module)
    rated = [(row.flops / row.tflops, row) for row in rows if row.flops and row.tflops]

    def mean(figure: Callable[[GpuBreakdownRow], float | None]) -> float | None:
        """Over the time for which the kernels ran."""
        if not rated or not all(figure(row) for _, row in rated):
            return None
        return ratio(sum(time * (figure(row) or 0) for time, row in rated), sum(time for time, _ in rated))

    precision = ", ".join(sorted({row.precision for row in rows if row.precision})) or None
    speed = mean(lambda row: row.tflops), mean(lambda row: row.peak_share), precision
    rated_ns = sum(time for time, _ in rated) / 1000
    return _GpuPart(row_text(first), first.frame, module, wall_ms, ratio(wall_ms, all_ms), *speed, rated_ns)


def _short_module(parts: list[_GpuPart]) -> Callable[[_GpuPart], str | None]:
    """`blocks.*.up` for `Net.blocks.*.up (Linear)`, unless there are several models."""
    paths = {part.module: part.module.partition(" (")[0] for part in parts if part.module}
    if len({path.partition(".")[0] for path in paths.values()}) == 1:
        paths = {module: _MODEL_NAME.sub("", path) for module, path in paths.items()}
    return lambda part: paths.get(part.module or "")


def _table(report: Report, rows: list[GpuBreakdownRow], layout: Layout) -> Table:
    all_ms, is_summary = sum(row.wall_ms for row in rows), layout.medium == "summary"
    groups = group_by(rows, lambda row: (row_text(row), row.frame, like_modules(row.module or "")))
    parts = sorted(
        (_part(same, all_ms) for same in groups.values()), key=lambda part: (-part.wall_ms, part.what)
    )
    process = shown_process(report)
    name = whose(report, process) if process else ""
    per_step = per_step_field(sum(row.step_ms or 0 for row in rows), layout)
    if is_summary:
        visible = sum(part.share >= VISIBLE for part in parts)
        if sum(part.share for part in parts[visible:]) < VISIBLE:
            parts = parts[:visible]
        layout = Layout(
            "summary", unit=layout.unit, top=min(10 if layout.top is None else layout.top, visible)
        )
    heading = f"on {name}'s GPU" if name else "on the GPU"
    fields = (
        Field(heading if is_summary else "activity", "text", "what", "name"),
        *([per_step._replace(combine="share", weight="wall_ms")] if per_step else []),
        SHARE,
        *([] if is_summary and per_step else [Field("time", "time", "wall_ms", "total", additive=True)]),
        Field("TFLOP/s", "number", "tflops", decimals=1, weight="rated_ns"),
        Field("of peak", "share", "peak_share", weight="rated_ns"),
        *([] if is_summary else [Field("precision", "text", "precision", combine="label")]),
        Field("module", "text", _short_module(parts) if is_summary else "module", combine="label"),
        _LINE,
    )
    title = f"Where the time of the GPU{f' of {name}' * bool(name)} goes, traced"
    table = layout.table(title, parts, fields, identity=lambda part: like_modules(part.module or ""))
    table.name, table.scope = "breakdown", "shown"
    table.optional_columns = ["time", "precision"]
    return table


def summary(report: Report, layout: Layout) -> Table:
    """The shares are of the time in which it worked. The host's table tells why it did not."""
    rows = _shown(report, report.gpu_breakdown)
    return _table(report, [row for row in rows if row.activity != gpu_work.IDLE], layout)


def whole(report: Report, layout: Layout) -> Table:
    """A file gets the report's own rows, of every process."""
    if layout.medium != "file":
        table = _table(report, _shown(report, report.gpu_breakdown), layout)
        table.note = " ".join([_ABOUT, *notes(report)])
        return table
    fields = (
        *IDENTITY,
        *(Field(name, "text", name) for name in ("phase", "activity", "operator", "module")),
        Field("file", "text", "frame.file"),
        Field("line", "id", "frame.line"),
        Field("wall", "time", "wall_ms", "total"),
        SHARE,
        Field("step", "time", "step_ms", "avg"),
        Field("tflops", "number", "tflops"),
        Field("peak share", "share", "peak_share"),
        Field("precision", "text", "precision"),
    )
    return layout.table("GPU breakdown, traced", report.gpu_breakdown, fields)


def synchronizations(report: Report, layout: Layout) -> Table:
    fields = (
        Field("call", "text", "operator", "name"),
        CALLS,
        Field("waited", "time", "wait_ms", "total"),
        Field("left idle", "time", "idle_ms"),
        _LINE,
    )
    note = (
        "The GPU ran out of work in each. Without the wait, it could have been busy for up to that much more."
    )
    table = layout.table("Synchronisations, traced", _shown(report, report.synchronizations), fields, note)
    table.scope = "shown"
    return table


def _pageable_copies(report: Report) -> list[_Copies]:
    """CUPTI names a copy after its ends, as in `Memcpy HtoD (Pageable -> Device)`."""
    copies = (
        ((kernel.name, user_frame(launcher.frames)), launcher)
        for kernel in report.kernels
        if kernel.kind == "memcpy" and "Pageable ->" in kernel.name
        for launcher in kernel.launchers
    )
    rows = [
        _Copies(*site, sum(one.calls for _, one in same), sum(one.gpu_ms for _, one in same))
        for site, same in group_by(copies, lambda copy: copy[0]).items()
    ]
    return sorted(rows, key=lambda row: -row.gpu_ms)


def pageable_copies(report: Report, layout: Layout) -> Table:
    fields = Field("copy", "text", "name", "name"), CALLS, GPU, _LINE
    return layout.table("Copies from pageable memory, traced", _pageable_copies(report), fields)


def notes(report: Report) -> Iterator[str]:
    """What could be faster, though it is no fault: it may be meant, or cost more than it gains."""
    rows = _shown(report, report.gpu_breakdown)
    own_ms, all_ms = sum(row.wall_ms for row in rows), sum(row.wall_ms for row in report.gpu_breakdown)
    slow = ((row.frame, row.wall_ms) for row in rows if row.precision == gpu_work.FLOAT32)
    if said := _share_and_line(sum_by_key(slow), own_ms):
        is_allowed = any(row.precision == gpu_work.TF32 and "mm" in (row.operator or "") for row in rows)
        other = (
            "sizes that are multiples of 8, since TF32 is already on"
            if is_allowed
            else 'from the A100 on, torch.set_float32_matmul_precision("high")'
        )
        yield f"float32 products that miss the tensor cores take {said}. Try torch.autocast, or {other}."
    if said := _share_and_line(
        sum_by_key((row.frame, row.gpu_ms) for row in _pageable_copies(report)), all_ms
    ):
        yield f"Copies from pageable memory take {said}. Try pin_memory=True, and copy with non_blocking=True."
    waits = ((row.frame, row.idle_ms or 0) for row in _shown(report, report.synchronizations))
    usually_busy = report.limit.gpu_busy if report.limit else None  # tracing adds to the idle time
    if said := _share_and_line(sum_by_key(waits), own_ms, most=1 - (usually_busy or 0)):
        yield f"Synchronisations leave the GPU idle for up to {said}. Wait for it less often, or later."


def _share_and_line(by_line: dict[Frame | None, float], all_ms: float, most: float = 1) -> str | None:
    share = min(ratio(sum(by_line.values()), all_ms), most)
    if share < WORTH_A_NOTE:
        return None
    line = max(by_line, key=by_line.__getitem__)
    where = f", {'most ' * (len(by_line) > 1)}at {file_and_line(line)}" if line else ""
    return f"{format_share(share)} of the time{where}"
