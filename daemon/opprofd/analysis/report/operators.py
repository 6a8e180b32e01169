"""The operator table, where sampled and traced figures stand side by side and are never added."""

from msgspec import Struct

from opprofd.common.units import ms, ratio
from opprofd.protos.v1.traced_pb2 import TracedOperator
from opprofd.protos.v1.window_pb2 import Window


class SampledTime(Struct):
    self_ms: float
    total_ms: float
    share: float
    samples: int


class TracedTime(Struct):
    calls: int
    self_ms: float
    total_ms: float
    avg_ms: float
    min_ms: float
    max_ms: float
    gpu_ms: float | None
    share: float
    gpu_avg_ms: float | None
    gpu_min_ms: float | None
    gpu_max_ms: float | None


class OperatorRow(Struct):
    name: str
    sampled: SampledTime | None
    traced: TracedTime | None
    package: str | None = None
    """Of a row that is named after a shared object."""


def operator_rows(job: Window) -> list[OperatorRow]:
    sampled_ns = sum(row.self_ns for row in job.native.operators)
    traced_ns = sum(row.self_ns for row in job.traced.operators)
    sampled = {
        row.name: SampledTime(ms(row.self_ns), ms(row.total_ns), ratio(row.self_ns, sampled_ns), row.samples)
        for row in job.native.operators
    }
    traced = {row.name: _traced_time(row, traced_ns) for row in job.traced.operators}
    packages = dict(sorted((row.name, row.package) for row in job.native.packages if row.package))
    names = sampled.keys() | traced.keys()
    rows = [OperatorRow(name, sampled.get(name), traced.get(name), packages.get(name)) for name in names]
    return sorted(rows, key=largest_first)


def largest_first(row: OperatorRow) -> tuple[float, float, str]:
    return -(row.sampled.self_ms if row.sampled else 0), -(row.traced.self_ms if row.traced else 0), row.name


def _traced_time(row: TracedOperator, all_self_ns: int) -> TracedTime:
    cpu, gpu = row.cpu, row.gpu
    return TracedTime(
        calls=cpu.count,
        self_ms=ms(row.self_ns),
        total_ms=ms(cpu.total_ns),
        avg_ms=ratio(ms(cpu.total_ns), cpu.count),
        min_ms=ms(cpu.min_ns),
        max_ms=ms(cpu.max_ns),
        gpu_ms=ms(gpu.total_ns) if gpu.count else None,
        share=ratio(row.self_ns, all_self_ns),
        gpu_avg_ms=ms(gpu.total_ns) / gpu.count if gpu.count else None,
        gpu_min_ms=ms(gpu.min_ns) if gpu.count else None,
        gpu_max_ms=ms(gpu.max_ns) if gpu.count else None,
    )
