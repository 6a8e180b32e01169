"""The report's table of GPUs, from NVML."""

from collections.abc import Sequence

from msgspec import Struct

from opprofd.analysis.windows import mean
from opprofd.protos.v1.window_pb2 import Window


class GpuRow(Struct):
    uuid: str
    name: str
    utilization: float | None
    memory_used_bytes: int | None
    power_watts: float | None


def gpu_rows(windows: Sequence[Window]) -> list[GpuRow]:
    """A row for each device, from one merged window for each process."""
    gpus = {gpu.uuid: gpu for window in windows for gpu in window.gpus}
    return [
        GpuRow(
            uuid,
            gpu.name,
            mean(gpu.utilization),
            round(gpu.memory_used_bytes.last) if gpu.memory_used_bytes.weight_ns else None,
            mean(gpu.power_watts),
        )
        for uuid, gpu in sorted(gpus.items())
    ]
