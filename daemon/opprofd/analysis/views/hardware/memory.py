"""The views of memory: what is alive, what operators allocate, and what the processes and devices hold."""

from typing import NamedTuple

from opprofd.analysis.findings.evidence.tensors import NO_STACK
from opprofd.analysis.report import Report
from opprofd.analysis.report.memory import GpuMemoryRow, TensorsRow
from opprofd.analysis.views.empty import filled
from opprofd.analysis.views.fields import Field
from opprofd.analysis.views.hardware.devices import DEVICE, UUID
from opprofd.analysis.views.job import IDENTITY
from opprofd.analysis.views.layout import Layout
from opprofd.analysis.views.model import Table
from opprofd.analysis.window.wording import place

_DEVICE = Field("device", "text", "device")
_OWNER = (*IDENTITY[:3], _DEVICE)
_TENSORS = (
    Field("size", "bytes", "size_bytes", "total", additive=True),
    Field("tensors", "count", "tensors", "calls", additive=True),
)


class _Alive(NamedTuple):
    owner: GpuMemoryRow
    row: TensorsRow


def memory(report: Report, layout: Layout) -> list[Table]:
    allocator_fields = (
        *_OWNER,
        Field("allocated", "bytes", "allocated_bytes", combine="last"),
        Field("most allocated", "bytes", "max_allocated_bytes", "max"),
        Field("reserved", "bytes", "reserved_bytes", combine="last"),
        Field("most reserved", "bytes", "max_reserved_bytes", combine="max"),
    )
    error_fields = (
        *_OWNER,
        Field("errors", "count", "out_of_memory.count"),
        *(
            Field(name, "bytes", f"out_of_memory.{name}_bytes", combine="last")
            for name in ("requested", "allocated", "reserved", "free")
        ),
        Field("line", "line", "out_of_memory.frame", combine="last"),
    )
    allocation_fields = (
        Field("operator", "text", "operator", "name"),
        _DEVICE,
        Field("allocations", "count", "allocations", "calls"),
        Field("allocated", "bytes", "allocated_bytes", "total"),
        Field("freed", "bytes", "freed_bytes"),
        Field("most held", "bytes", "max_held_bytes", "max"),
    )
    resident = (
        *IDENTITY,
        Field("last", "bytes", "rss_bytes", combine="last"),
        Field("most", "bytes", "max_rss_bytes", "max"),
    )
    on_device = (
        *DEVICE,
        Field("last", "bytes", "memory_used_bytes", combine="last"),
        Field("most", "bytes", "max_memory_used_bytes", "max"),
        Field("capacity", "bytes", "memory_total_bytes", combine="last"),
        UUID,
    )
    how = "Allocations by operator need `opprofd attach PID --trace-memory`."
    processes = [row for row in report.processes if row.rss_bytes is not None]
    failed = [row for row in report.gpu_memory if row.out_of_memory]
    at_error = [
        _Alive(owner, row) for owner in failed if owner.out_of_memory for row in owner.out_of_memory.alive
    ]
    alive = [_Alive(owner, row) for owner in report.gpu_memory for row in owner.alive]
    why_no_lines = "" if alive or at_error else "A job that keeps a memory history of its own gives no lines."
    kept_fields = (Field("made in", "frame", "frame"), *_TENSORS, _DEVICE)
    tables = [
        layout.table("PyTorch's GPU allocator, traced", report.gpu_memory, allocator_fields, why_no_lines),
        layout.table("Out of memory, traced", failed, error_fields),
        _alive_table("Alive on the GPU at the error, traced", at_error, layout),
        _alive_table("Alive on the GPU, traced", alive, layout),
        layout.table("Made step after step and not freed, traced", report.kept_tensors, kept_fields),
        layout.table("Allocations by operator, traced", report.allocations, allocation_fields),
        layout.table("Resident memory, sampled", processes, resident, "" if report.allocations else how),
        layout.table("GPU memory, sampled", report.gpus, on_device),
    ]
    return filled(tables, f"No memory figures were recorded. {how}")


def summary(report: Report, layout: Layout) -> Table:
    """Of one device: one that ran out of memory, or else the fullest."""
    owner = max(
        report.gpu_memory, key=lambda row: (bool(row.out_of_memory), row.allocated_bytes), default=None
    )
    if owner is None:
        return layout.table("", (), ())
    state = owner.out_of_memory or owner
    whose = owner.device if owner.rank is None else f"{owner.device} of rank {owner.rank}"
    when = " at the error" if owner.out_of_memory else ""
    line = Field(
        f"alive on {whose}{when}", "text", lambda row: place(row.frame) if row.frame else f"({NO_STACK})"
    )
    return layout.table("Alive on the GPU", state.alive, (line, *_TENSORS), usual_rows=5)


def _alive_table(title: str, rows: list[_Alive], layout: Layout) -> Table:
    fields = (
        Field("made in", "frame", "row.frame"),
        *(field.within("row") for field in _TENSORS),
        *(field.within("owner") for field in _OWNER),
    )
    note = "Tensors without a line were made in a backward pass, or before tracing began."
    ordered = sorted(rows, key=lambda alive: -alive.row.size_bytes)
    table = layout.table(title, ordered, fields, note if any(one.row.frame is None for one in rows) else "")
    table.scope = "latest"
    return table
