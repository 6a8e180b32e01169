"""The rows that the page draws as one step's bar, and by which it opens each part."""

from collections.abc import Iterator, Sequence
from typing import Any

from opprofd.analysis.breakdown import limit
from opprofd.analysis.breakdown.wording import activity_name
from opprofd.analysis.classify import gpu_work as on_gpu
from opprofd.analysis.exports.html.data.tally import SourceLayout, Tally, tally_of
from opprofd.analysis.report import Report
from opprofd.analysis.report.breakdown import BreakdownRow
from opprofd.analysis.views import breakdown
from opprofd.analysis.views.fields import Field, Reader
from opprofd.analysis.views.hardware import gpu_work
from opprofd.analysis.views.hardware.load import gpu_shares
from opprofd.analysis.views.job import main_processes

_ON_GPU = {on_gpu.COMMUNICATION: "exposed communication"}
_BY_LOAD = {
    "GPU busy": (on_gpu.COMPUTE, "busy"),
    "GPU computes": (on_gpu.COMPUTE, "compute"),
    limit.DATA: (limit.DATA, "idle, waiting for data"),
    limit.COMMUNICATION: (limit.COMMUNICATION, "communication"),
    limit.HOST: (limit.HOST, "idle, waiting for the host"),
    "idle": (on_gpu.IDLE, "idle"),
}
"""For each of `gpu_shares`, its key and name in the bar."""
_WITHOUT_LOAD = {
    "waiting for it": (on_gpu.COMPUTE, "busy while the host waits"),
    limit.HOST: ("unknown", "not known"),
}
_KEPT = 3
"""The keys that a bar is split by."""


def _worker_key(row: BreakdownRow) -> str:
    return "idle" if breakdown.is_idle(row) else row.activity


def _worker_activity(row: BreakdownRow) -> str:
    return breakdown.row_text(row) if breakdown.is_idle(row) else activity_name(row.activity)


def bars_of(report: Report, most_rows: int) -> Iterator[Tally]:
    main = main_processes(report)
    ids = {(process.host, process.pid) for process in main}
    host = [row for row in report.breakdown if (row.host, row.pid) in ids]
    workers = [row for row in report.breakdown if (row.host, row.pid) not in ids]

    def bar(
        name: str, rows: Sequence[Any], activity: Reader, what: Reader, key: Reader = "activity"
    ) -> Iterator[Tally]:
        fields = (
            Field("activity", "text", key),
            Field("name", "text", activity),
            Field("phase", "text", "phase"),
            Field("what", "text", what),
            Field("module", "text", "module"),
            Field("line", "line", "frame"),
            Field("wall", "time", "wall_ms"),
        )
        if rows:
            table = SourceLayout("page").table(name, sorted(rows, key=lambda row: -row.wall_ms), fields)
            yield tally_of("bar", table, most_rows, _KEPT)

    yield from bar("host", host, lambda row: activity_name(row.activity), breakdown.row_text)
    yield from bar("workers", workers, _worker_activity, breakdown.row_text, _worker_key)
    yield from bar(
        "gpu", report.gpu_breakdown, lambda row: _ON_GPU.get(row.activity, row.activity), gpu_work.row_text
    )
    if report.limit and (shares := gpu_shares(report, main[0])):
        parts = _WITHOUT_LOAD if report.limit.gpu_busy is None else _BY_LOAD
        fields = (
            Field("activity", "text", lambda share: parts[share][0]),
            Field("name", "text", lambda share: parts[share][1]),
            Field("wall", "time", lambda share: shares[share] * main[0].duration_ms),
        )
        yield tally_of("bar", SourceLayout("page").table("load", list(shares), fields), most_rows)
