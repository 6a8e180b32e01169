"""The Window, which is what one process did in one interval: writing, merging and trimming it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from opprofd.analysis.window.stacks import StackInterner
from opprofd.common.units import ms
from opprofd.protos.v1.common_pb2 import Gauge, Role, Timing
from opprofd.protos.v1.window_pb2 import Window

OTHER = "(other)"
"""The row that keeps whatever a cap cut off."""
JOB_ENDED = "the job ended"
"""Why an attachment ended, and how a source's reason begins when it tells of that."""
DAEMON_STOPPING = "the daemon is stopping"
"""Why an attachment ended that the next daemon will resume."""
LAUNCHES_WITHOUT_KERNELS = "launches without kernels"
ZERO_TIMES = "GPU events with zero timestamps"
CUPTI_SILENT = "windows in which CUPTI recorded nothing"
"""The losses that tell a trace which lacks its kernels from that of an idle GPU."""


class ProcessKey(NamedTuple):
    host: str
    pid: int
    start_ticks: int


class Draft:
    """A window that is being filled in."""

    def __init__(self, window: Window | None = None) -> None:
        self.window = Window() if window is None else window
        self.stacks = StackInterner(self.window.stack_table)


def process_key(window: Window) -> ProcessKey:
    return ProcessKey(window.host, window.process.pid, window.process.start_ticks)


def rank_of(window: Window) -> int | None:
    return window.process.rank if window.process.HasField("rank") else None


def role_name(role: Role.ValueType) -> str:
    known = role in Role.values() and role != Role.ROLE_UNSPECIFIED
    return Role.Name(role).removeprefix("ROLE_").lower() if known else "other"


def end_unix_ns(window: Window) -> int:
    return window.spans[-1].end_unix_ns if window.spans else window.start_unix_ns + window.duration_ns


def middle_unix_ns(window: Window) -> int:
    """Places it among the windows of other processes, which are not cut at the same instant."""
    return (window.start_unix_ns + end_unix_ns(window)) // 2


def in_end_order(windows: Iterable[Window]) -> list[Window]:
    return sorted(windows, key=lambda window: (end_unix_ns(window), process_key(window)))


def spans_of(window: Window) -> list[tuple[int, int]]:
    if window.spans:
        return [(span.start_unix_ns, span.end_unix_ns) for span in window.spans]
    return [(window.start_unix_ns, window.start_unix_ns + window.duration_ns)]


def union(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if joined and start <= joined[-1][1]:
            joined[-1] = (joined[-1][0], max(end, joined[-1][1]))
        else:
            joined.append((start, end))
    return joined


def add_reading(gauge: Gauge, value: float, weight_ns: int, unix_ns: int) -> None:
    """Adds a reading that stands for `weight_ns` of time."""
    gauge.max = max(gauge.max, value) if gauge.weight_ns else value
    weight_ns = max(weight_ns, 1)
    gauge.weighted_sum += value * weight_ns
    gauge.weight_ns += weight_ns
    gauge.last = value
    gauge.last_unix_ns = unix_ns


def mean(gauge: Gauge) -> float | None:
    return gauge.weighted_sum / gauge.weight_ns if gauge.weight_ns else None


def add_duration(timing: Timing, duration_ns: int) -> None:
    timing.min_ns = min(timing.min_ns, duration_ns) if timing.count else duration_ns
    timing.max_ns = max(timing.max_ns, duration_ns)
    timing.count += 1
    timing.total_ns += duration_ns


def present(message: Any, field: str) -> int | None:
    return int(getattr(message, field)) if message.HasField(field) else None


def present_ms(message: Any, field: str) -> float | None:
    return ms(getattr(message, field)) if message.HasField(field) else None
