"""The peaks of memory in two runs. They are shown, and never fail a run."""

from collections.abc import Iterable

from opprofd.analysis.diff.model import MemoryDiff
from opprofd.analysis.report import Report


def compare_memory(before: Report, after: Report) -> list[MemoryDiff]:
    was, now = _peaks(before), _peaks(after)
    return [
        MemoryDiff(name, first, second, second - first, second / first - 1)
        for name, first in was.items()
        if first > 0 and (second := now[name]) > 0
    ]


def _peaks(report: Report) -> dict[str, int]:
    """Of the largest process of each kind. Forked workers share pages, so a sum would mislead."""

    def resident(role: str) -> int:
        return _largest(row.max_rss_bytes for row in report.processes if row.role == role)

    on_gpus = (row.max_memory_bytes for gpu in report.gpus for row in gpu.processes)
    return {"trainer": resident("trainer"), "worker": resident("worker"), "GPU": _largest(on_gpus)}


def _largest(sizes: Iterable[int | None]) -> int:
    return max(filter(None, sizes), default=0)
