"""From windows to the current value of each series."""

from collections import defaultdict
from collections.abc import Iterator

from opprofd.analysis.classify.xids import PROGRAM_XIDS
from opprofd.analysis.steps.counts import CurrentCounter, StepCount, StepCounter
from opprofd.analysis.window import mean, present, role_name
from opprofd.common.metrics import (
    MAX_LABEL_CHARS,
    OUTCOMES,
    Labels,
    MetricSample,
    labels_of,
    largest_of_each_kind,
)
from opprofd.common.units import SECOND
from opprofd.daemon.api.metrics.top_names import TopNames
from opprofd.protos.v1.common_pb2 import ROLE_TRAINER
from opprofd.protos.v1.gpu_pb2 import Gpu
from opprofd.protos.v1.inspect_pb2 import SOURCE_STATE_OFF
from opprofd.protos.v1.verdict_pb2 import Verdict
from opprofd.protos.v1.window_pb2 import Window

_MAX_GPUS = 16
_FAULT_METRICS = ("gpu_xid_errors_total", "gpu_faults_total", "gpu_lost")


def _short(value: str) -> str:
    return value[:MAX_LABEL_CHARS]


def group_labels(window: Window) -> Labels:
    """A trainer has series of its own. Workers come and go, so all those of one rank share theirs."""
    process = window.process
    is_trainer = process.role == ROLE_TRAINER
    return labels_of(
        host=window.host,
        attachment=window.attachment_id,
        role=role_name(process.role),
        rank=str(process.rank) if process.HasField("rank") else "",
        pid=str(process.pid) * is_trainer,
        script=process.name * is_trainer,
        **{
            name: process.labels.get(name, "")
            for name in ("user", "slurm_job", "container", "pod", "namespace")
        },
    )


class SeriesGroup:
    """The series that share one `group_labels`."""

    def __init__(self) -> None:
        self._counters: dict[tuple[str, Labels], float] = defaultdict(float)
        self._gauges: dict[int, list[MetricSample]] = {}
        self._sampled = TopNames()
        self._traced = TopNames()
        self._steps = CurrentCounter()
        self._step_labels: Labels = ()
        self._step_counter: StepCounter | None = None
        self._own_gpus: set[str] = set()
        self.faulty_gpus: set[str] = set()

    def add(self, window: Window) -> None:
        self._count_operators(window)
        self._count_host(window)
        self._count_sources(window)
        if window.process.role == ROLE_TRAINER:
            self._count_training(window)
        self._gauges[window.process.pid] = list(_gauges(window))

    def forget(self, pid: int) -> None:
        self._gauges.pop(pid, None)

    def samples(self, all_gpus: bool) -> Iterator[MetricSample]:
        """A trainer that is on no GPU has the figures of all, which may be those of other jobs."""
        for sample in self._samples():
            if all_gpus or (gpu := dict(sample.labels).get("gpu")) is None or gpu in self._own_gpus:
                yield sample

    def faults(self, all_gpus: bool) -> Iterator[MetricSample]:
        for sample in self.samples(all_gpus):
            if sample.name in _FAULT_METRICS and dict(sample.labels).get("gpu") in self.faulty_gpus:
                yield sample

    def _samples(self) -> Iterator[MetricSample]:
        for (name, labels), value in self._counters.items():
            names = self._traced if name.startswith("traced") else self._sampled
            if not labels or labels[0][0] != "operator" or names.shows(labels[0][1]):
                yield MetricSample(name, labels, value)
        gauges: dict[tuple[str, Labels], float] = {("job_processes", ()): 0}
        for name, labels, value in (sample for samples in self._gauges.values() for sample in samples):
            combine = sum if name.startswith("job_") else min
            gauges[name, labels] = (
                combine((gauges[name, labels], value)) if (name, labels) in gauges else value
            )
        yield from (MetricSample(name, labels, value) for (name, labels), value in gauges.items())

    def _count(self, name: str, amount: float, **labels: str) -> None:
        self._counters[name, labels_of(**labels)] += max(amount, 0)

    def _count_operators(self, window: Window) -> None:
        sampled, traced = window.native.operators, window.traced.operators
        label = self._sampled.admit({_short(row.name): row.self_ns for row in sampled})
        for row in sampled:
            self._count("operator_self_seconds_total", row.self_ns / SECOND, operator=label[_short(row.name)])
        if traced:
            label = self._traced.admit({_short(op.name): op.self_ns + op.gpu.total_ns for op in traced})
        for op in traced:
            operator = label[_short(op.name)]
            self._count("traced_operator_calls_total", op.cpu.count, operator=operator)
            self._count("traced_operator_self_seconds_total", op.self_ns / SECOND, operator=operator)
            if op.gpu.count:
                self._count("traced_operator_gpu_seconds_total", op.gpu.total_ns / SECOND, operator=operator)

    def _count_training(self, window: Window) -> None:
        for phase in window.python.phases:
            self._count("phase_seconds_total", phase.wall_ns / SECOND, phase=phase.name)
        if count := self._steps.count_in(window):
            self._count_steps(count, window)
        if any(status.name == "trace" for status in window.sources):
            self._count("traced_windows_total", window.traced.captures)
            self._count("trace_cost_seconds_total", (window.traced.cost_ns + window.steps.cost_ns) / SECOND)
            self._count("trace_lost_records_total", sum(loss.count for loss in window.traced.losses))
        if window.host_figures.HasField("throttled_ns"):
            self._count("job_throttled_seconds_total", window.host_figures.throttled_ns / SECOND)
        for gpu in window.gpus[:_MAX_GPUS]:
            self._count("gpu_xid_errors_total", sum(error.count for error in gpu.xid_errors), **_device(gpu))
            faults = sum(error.count for error in gpu.xid_errors if error.xid not in PROGRAM_XIDS)
            self._count("gpu_faults_total", faults, **_device(gpu))
            if faults or gpu.lost:
                self.faulty_gpus.add(gpu.uuid)
            if gpu.used_by_process:
                self._own_gpus.add(gpu.uuid)

    def _count_steps(self, count: StepCount, window: Window) -> None:
        """A new unit replaces the old one's series, so that no query adds the two."""
        labels = labels_of(method=count.counter.method, unit=count.counter.unit)
        steps, total_ns = count.steps, count.durations.total_ns
        if labels == self._step_labels and count.counter != self._step_counter:
            # A watchpoint's first count reaches back over steps that the agent has given already.
            runs = [run for run in count.runs() if run.end_unix_ns > window.start_unix_ns]
            steps, total_ns = sum(run.steps for run in runs), sum(run.duration_ns for run in runs)
        for name, amount in (("steps_total", steps), ("step_seconds_total", total_ns / SECOND)):
            if labels != self._step_labels:
                self._counters.pop((name, self._step_labels), None)
            self._counters[name, labels] += amount
        self._step_labels, self._step_counter = labels, count.counter

    def _count_host(self, window: Window) -> None:
        host = window.host_figures
        if host.HasField("user_cpu_ns"):
            self._count("job_cpu_seconds_total", (host.user_cpu_ns + host.system_cpu_ns) / SECOND)
        if waits := [thread.run_queue_ns for thread in host.threads if thread.HasField("run_queue_ns")]:
            self._count("job_run_queue_seconds_total", sum(waits) / SECOND)
        if host.HasField("read_bytes"):
            self._count("job_read_bytes_total", host.read_bytes)
            self._count("job_written_bytes_total", host.write_bytes)

    def _count_sources(self, window: Window) -> None:
        for status in window.sources:
            self._count("source_samples_total", status.samples, source=status.name)
            self._count("source_failed_samples_total", status.failed, source=status.name)
            self._count("source_dropped_samples_total", status.dropped, source=status.name)
            self._count("source_cpu_seconds_total", status.cost_cpu_ns / SECOND, source=status.name)
            if status.pauses.count:
                self._count("source_pause_seconds_total", status.pauses.total_ns / SECOND, source=status.name)


def _device(gpu: Gpu) -> dict[str, str]:
    return {"gpu": gpu.uuid, "model": gpu.name}


def _gauges(window: Window) -> Iterator[MetricSample]:
    yield MetricSample("job_processes", (), 1)
    if window.host_figures.rss_bytes.weight_ns:
        yield MetricSample("job_resident_memory_bytes", (), window.host_figures.rss_bytes.last)
    for status in window.sources:
        yield MetricSample("source_up", labels_of(source=status.name), status.state != SOURCE_STATE_OFF)
    for gpu in window.gpus[:_MAX_GPUS] if window.process.role == ROLE_TRAINER else ():
        # In the window in which it is lost, a device has a row from before and one from after.
        is_lost = any(row.lost for row in window.gpus if row.uuid == gpu.uuid)
        yield MetricSample("gpu_lost", labels_of(**_device(gpu)), is_lost)
        for name, gauge, scale in (
            ("gpu_utilization_ratio", gpu.utilization, 1),
            ("gpu_memory_used_bytes", gpu.memory_used_bytes, 1),
            ("gpu_memory_capacity_bytes", gpu.memory_total_bytes, 1),
            ("gpu_power_watts", gpu.power_watts, 1),
            ("gpu_temperature_celsius", gpu.temperature_celsius, 1),
            ("gpu_sm_clock_hertz", gpu.sm_clock_mhz, 1e6),
        ):
            if (value := mean(gauge)) is not None:
                yield MetricSample(name, labels_of(**_device(gpu)), value * scale)
        for reason in gpu.throttling:
            if (value := mean(reason.value)) is not None:
                yield MetricSample(
                    "gpu_throttled_ratio", labels_of(**_device(gpu), reason=reason.name), value
                )


def verdict_samples(verdict: Verdict) -> Iterator[MetricSample]:
    for outcome, name in OUTCOMES.items() if verdict.outcome else ():
        yield MetricSample("verdict", labels_of(outcome=name), outcome == verdict.outcome)
    for finding in largest_of_each_kind(verdict):
        labels = labels_of(kind=finding.kind, rank=present(finding, "rank"))
        yield MetricSample("finding", labels, 1)
        if finding.HasField("share"):
            yield MetricSample("finding_share_ratio", labels, finding.share)
