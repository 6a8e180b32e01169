"""Who was profiled, how well each source worked, and what that cost."""

from collections.abc import Sequence

from msgspec import Struct

from opprofd.analysis.breakdown import Row
from opprofd.analysis.report.stacks import PhaseRow, phase_rows, phase_times
from opprofd.analysis.report.traced import GpuTime, gpu_time
from opprofd.analysis.steps.summary import StepSummary, step_summary
from opprofd.analysis.window import JOB_ENDED, mean, present, rank_of, role_name
from opprofd.common.grouping import group_by
from opprofd.common.units import ms, ratio
from opprofd.protos.v1.inspect_pb2 import SOURCE_STATE_OFF, SOURCE_STATE_OK
from opprofd.protos.v1.window_pb2 import SourceStatus, Window

_SOURCE_ORDER = {"python": 0, "native": 1, "steps": 2, "host": 3, "nvml": 4, "trace": 5}


class ProcessRow(Struct):
    host: str
    pid: int
    rank: int | None
    role: str
    name: str
    parent_pid: int | None
    framework: str | None
    framework_version: str | None
    python_version: str | None
    labels: dict[str, str]
    duration_ms: float
    cpu: float | None
    """Cores in use, on average."""
    rss_bytes: int | None
    max_rss_bytes: int | None
    read_bytes: int | None
    write_bytes: int | None
    phases: list[PhaseRow]
    steps: StepSummary | None
    gpu_time: GpuTime | None = None
    job: str | None = None
    """As in a finding."""


class SourceRow(Struct):
    name: str
    host: str
    pid: int
    state: str
    reason: str | None
    remedy: str | None
    method: str | None
    expected: int
    samples: int
    failed: int
    dropped: int


class NodeRow(Struct):
    """A daemon that was followed, or asked for its history."""

    address: str
    host: str | None
    up: bool
    error: str | None
    clock_offset_ms: float


class Cost(Struct):
    """What profiling cost."""

    cpu: float
    """Cores that the sources used, py-spy included."""
    pauses: int
    paused_ms: float
    max_pause_ms: float | None
    trace_share: float | None
    """The share of its time that the worst-hit process lost to tracing."""
    trace_stall_ms: float | None
    dropped_windows: int = 0


def process_row(window: Window, breakdown: Sequence[Row] = (), job: str | None = None) -> ProcessRow:
    process, host = window.process, window.host_figures
    has_cpu = host.HasField("user_cpu_ns") and host.observed_ns
    has_rss = mean(host.rss_bytes) is not None
    return ProcessRow(
        host=window.host,
        pid=process.pid,
        rank=rank_of(window),
        role=role_name(process.role),
        name=process.name,
        parent_pid=process.parent_pid or None,
        framework=process.framework or None,
        framework_version=process.framework_version or None,
        python_version=process.python_version or None,
        labels=dict(sorted(process.labels.items())),
        duration_ms=ms(window.duration_ns),
        cpu=(host.user_cpu_ns + host.system_cpu_ns) / host.observed_ns if has_cpu else None,
        rss_bytes=round(host.rss_bytes.last) if has_rss else None,
        max_rss_bytes=round(host.rss_bytes.max) if has_rss else None,
        read_bytes=present(host, "read_bytes"),
        write_bytes=present(host, "write_bytes"),
        phases=phase_rows(phase_times(window, breakdown)),
        steps=step_summary([window]),
        gpu_time=gpu_time(window),
        job=job,
    )


def source_rows(window: Window) -> list[SourceRow]:
    by_name = group_by(window.sources, lambda status: status.name)
    names = sorted(by_name, key=lambda name: (_SOURCE_ORDER.get(name, len(_SOURCE_ORDER)), name))
    return [_source_row(window, by_name[name]) for name in names]


def _source_row(window: Window, statuses: list[SourceStatus]) -> SourceRow:
    """A source that was anything but ok for part of the time is degraded, for its longest-held reason.

    What it said of the job's end comes before that.
    """
    states = {status.state for status in statuses}
    telling = max(
        statuses,
        key=lambda s: (
            s.state != SOURCE_STATE_OK,
            s.reason.startswith(JOB_ENDED),
            bool(s.reason),
            s.duration_ns,
            s.reason,
        ),
    )
    return SourceRow(
        name=telling.name,
        host=window.host,
        pid=window.process.pid,
        state="ok" if states == {SOURCE_STATE_OK} else "off" if states == {SOURCE_STATE_OFF} else "degraded",
        reason=telling.reason or None,
        remedy=telling.remedy or None,
        method=", ".join(sorted({status.method for status in statuses} - {""})) or None,
        expected=sum(status.expected for status in statuses),
        samples=sum(status.samples for status in statuses),
        failed=sum(status.failed for status in statuses),
        dropped=sum(status.dropped for status in statuses),
    )


def cost(windows: Sequence[Window], covered_ns: int) -> Cost:
    statuses = [status for window in windows for status in window.sources]
    pauses = [status.pauses for status in statuses if status.pauses.count]
    traced = [window for window in windows if window.traced.cost_ns]
    lost_ns = [(window.traced.cost_ns + window.steps.cost_ns, window.duration_ns) for window in windows]
    return Cost(
        cpu=ratio(sum(status.cost_cpu_ns for status in statuses), covered_ns),
        pauses=sum(timing.count for timing in pauses),
        paused_ms=ms(sum(timing.total_ns for timing in pauses)),
        max_pause_ms=max((ms(timing.max_ns) for timing in pauses), default=None),
        trace_share=max((ratio(cost_ns, of_ns) for cost_ns, of_ns in lost_ns if cost_ns), default=None),
        trace_stall_ms=max((ms(window.traced.stall_ns) for window in traced), default=None),
    )
