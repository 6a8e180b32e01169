"""The views of GPUs, their kernels and memory."""

from typing import Any

from opprofd.analysis.classify.xids import xid_text
from opprofd.analysis.report import Report
from opprofd.analysis.views.empty import filled, why_not_sampled, why_not_traced
from opprofd.analysis.views.fields import CALLS, GPU, Field
from opprofd.analysis.views.hardware import gpu_work
from opprofd.analysis.views.layout import Layout
from opprofd.analysis.views.model import Table
from opprofd.common.units import ratio

KERNEL_FIELDS = (
    CALLS,
    GPU,
    Field("avg", "time", lambda row: ratio(row.gpu_ms, row.calls), "gpu_avg", weight="calls"),
    Field("min", "time", "min_ms", "gpu_min"),
    Field("max", "time", "max_ms", "gpu_max"),
    Field("kind", "text", "kind"),
    Field(
        "operator",
        "text",
        lambda row: row.launchers[0].operator or None if row.launchers else None,
        combine="label",
    ),
    Field("kernel", "text", "name", "name"),
)
AS_GPU_KEY = {"total": "gpu", "self": "gpu", "avg": "gpu_avg", "min": "gpu_min", "max": "gpu_max"}
"""A kernel has no other time."""

DEVICE = (
    Field("host", "text", "host"),
    Field("device", "text", "device", combine="label"),
    Field("GPU", "text", "name"),
)
UUID = Field("uuid", "text", "uuid")


def kernels(report: Report, layout: Layout) -> list[Table]:
    all_ms = sum(row.gpu_ms for row in report.kernels)
    share = Field("share", "share", lambda row: ratio(row.gpu_ms, all_ms), combine="share", weight="gpu_ms")
    how = "The job must run on a GPU; for Paddle and JAX add --trace-gpu."
    note = "" if report.kernels else why_not_traced(report, "GPU kernels", how)
    layout.sort = AS_GPU_KEY.get(layout.sort or "", layout.sort)
    fields = (*KERNEL_FIELDS[:2], share, *KERNEL_FIELDS[2:])
    return [layout.table("Kernels, traced", report.kernels, fields, note)]


def _gpu_time(report: Report, layout: Layout) -> Table:
    """A file keeps the names `overlap` and `share`, which programs read."""
    time, is_file = report.gpu_time, layout.medium == "file"
    if time is None:
        return layout.table("GPU time, traced", (), ())
    whole = {"busy": time.busy_ms, "idle": time.idle_ms, "compute": time.compute_ms}
    whole["communication"] = time.communication_ms
    parts = {"overlap" if is_file else "hidden communication": time.overlap_ms}
    if not is_file:
        parts["exposed communication"] = time.exposed_communication_ms
    times = whole | (parts if time.communication_ms or is_file else {})

    def of_communication(name: str) -> float | None:
        return parts[name] / time.communication_ms if name in parts and time.communication_ms else None

    fields = (
        Field("GPU was", "text", lambda name: name),
        Field("time", "time", times.get),
        Field(
            "share" if is_file else "of all GPU time",
            "share",
            lambda name: ratio(times[name], time.busy_ms + time.idle_ms),
            combine="share",
            weight=times.get,
        ),
        Field("of communication", "share", of_communication, combine="share", weight=parts.get),
    )
    note = "Summed over devices." + " Hidden communication ran during compute." * bool(time.communication_ms)
    return layout.table("GPU time, traced", list(times), fields, note)


def _warnings(row: Any) -> str | None:
    said = [f"{reason} {share:.0%}" for reason, share in (row.throttling or {}).items()]
    said += [f"{xid_text(error.xid)} x{error.count}" for error in row.xid_errors]
    said += ["lost"] * row.lost + ["not matched to the job"] * row.device_level_only
    return ", ".join(said) or None


def gpu(report: Report, layout: Layout) -> list[Table]:
    fields = (
        *DEVICE,
        Field("load", "share", "utilization", "avg"),
        Field("max load", "share", "max_utilization", "max"),
        Field("tensor cores", "share", lambda row: row.gpm.get("tensor_busy")),
        Field("memory load", "share", lambda row: row.gpm.get("dram_busy")),
        Field("memory used", "bytes", "memory_used_bytes", combine="last"),
        Field("watts", "count", "power_watts", combine="mean"),
        Field("SM MHz", "count", "sm_clock_mhz", combine="mean"),
        Field("max Celsius", "count", "max_temperature_celsius", combine="max"),
        Field("warnings", "text", _warnings, combine="label"),
        UUID,
    )
    metrics = [(row, name, value) for row in report.gpus for name, value in row.gpm.items()]
    metric_fields = (
        Field("metric", "text", lambda metric: metric[1]),
        Field("mean", "number", lambda metric: metric[2]),
        Field("uuid", "text", lambda metric: metric[0].uuid),
    )
    tables = [
        layout.table("GPUs, sampled", report.gpus, fields),
        layout.table("GPU performance metrics, sampled", metrics, metric_fields),
        _gpu_time(report, layout),
        gpu_work.whole(report, layout),
        gpu_work.synchronizations(report, layout),
        gpu_work.pageable_copies(report, layout),
    ]
    if report.tracing and report.tracing.losses and not report.gpu_time:
        return filled(tables, "Too many kernels were lost to tell when the GPU was busy.")
    return filled(tables, why_not_sampled(report, "nvml", "GPU readings"))
