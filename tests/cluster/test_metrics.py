import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from opprofd.common.metrics import MetricSample
from opprofd.daemon.api.metrics.exporter import FAULTS_KEPT_NS, MAX_GROUPS, Exporter
from opprofd.daemon.api.metrics.top_names import MAX_SHOWN
from opprofd.daemon.sources.nvml.device import THROTTLE_REASONS
from opprofd.protos.v1.common_pb2 import ROLE_TRAINER, ROLE_WORKER, JobId, Timing
from opprofd.protos.v1.service_pb2 import StreamWindowsResponse
from opprofd.protos.v1.verdict_pb2 import OUTCOME_HUNG
from opprofd.protos.v1.window_pb2 import StepTimes, Window


def interval(operators, pid=1, role=ROLE_TRAINER, last=False):
    rows = [{"name": name, "self_ns": ns} for name, ns in operators.items()]
    window = Window(
        attachment_id="a", process={"pid": pid, "role": role}, native={"operators": rows}, last=last
    )
    return StreamWindowsResponse(attachment_id="a", windows=[window])


def operator_series(exporter):
    registry = CollectorRegistry()
    registry.register(exporter.visible_to(None))
    families = text_string_to_metric_families(generate_latest(registry).decode())
    samples = [sample for family in families for sample in family.samples if "operator" in sample.labels]
    return {(sample.labels.get("pid"), sample.labels["operator"]): sample.value for sample in samples}


@given(st.lists(st.tuples(st.integers(0, 150), st.integers(1, 10**9)), min_size=1, max_size=8))
def test_counters_never_fall_and_stay_bounded_while_the_top_operators_change(phases):
    exporter, highest = Exporter("n", list), {}
    for first, weight in phases:
        exporter.observe(interval({f"op{first + index}": weight * (index + 1) for index in range(60)}))
        series = operator_series(exporter)
        assert len(series) <= MAX_SHOWN + 1
        assert all(value >= highest.get(key, 0) for key, value in series.items())
        highest |= series


def test_an_operator_that_becomes_heavy_late_gets_its_own_series():
    exporter = Exporter("n", list)
    exporter.observe(interval({f"op{index}": 1000 for index in range(200)}))
    exporter.observe(interval({"late": 10**9}))
    assert operator_series(exporter)["1", "late"] == 1


def test_workers_share_series_that_outlive_them_and_all_end_with_the_job():
    exporter, name = Exporter("n", list), 'a"b\n\\{c} 模型\x1b'
    for pid in range(500):
        exporter.observe(interval({name: 10**9}, pid, ROLE_WORKER, last=True))
    assert operator_series(exporter) == {(None, name): 500}
    for pid in range(2 * MAX_GROUPS):
        exporter.observe(interval({"op": 1}, pid))
    assert len(operator_series(exporter)) == MAX_GROUPS
    exporter.observe(StreamWindowsResponse(attachment_id="a", end_reason="the job ended"))
    assert operator_series(exporter) == {}


def test_one_user_does_not_shut_another_out_of_the_metrics():
    exporter = Exporter("n", list)
    for user, pids in [("ada", range(2 * MAX_GROUPS)), ("bob", range(1000, 1003))] * 2:
        for pid in pids:
            message = interval({user: 1}, pid)
            message.attachment_id = message.windows[0].attachment_id = message.windows[0].process.job.user = (
                user
            )
            exporter.observe(message)
    users = [operator for _, operator in operator_series(exporter)]
    assert (users.count("ada"), users.count("bob")) == (MAX_GROUPS - 3, 3)


def test_the_manuals_bounds_on_series_hold():
    def series(traced, gpus):
        exporter, operators = Exporter("n", list), {f"op{index}": 1000 for index in range(200)}
        message = interval(operators)
        window = message.windows[0]
        for name in ("forward", "backward", "optimizer", "data", "communication", "checkpoint", "other"):
            window.python.phases.add(name=name, wall_ns=1)
        for name in ("python", "native", "host", "nvml", *["trace"] * traced):
            window.sources.add(name=name, pauses={"count": 1})
        for name in operators if traced else ():
            window.traced.operators.add(name=name, self_ns=1, gpu={"count": 1})
        window.steps.counted.count = window.steps.estimated_microsteps = 1
        host = window.host_figures
        host.user_cpu_ns = host.read_bytes = host.throttled_ns = host.rss_bytes.weight_ns = 1
        host.threads.add(run_queue_ns=1)
        for number in range(gpus):
            gpu = window.gpus.add(uuid=str(number))
            for field in gpu.DESCRIPTOR.fields:
                if field.message_type is not None and field.message_type.name == "Gauge":
                    getattr(gpu, field.name).weight_ns = 1
            for name in THROTTLE_REASONS:
                gpu.throttling.add(name=name, value={"weight_ns": 1})
        exporter.observe(message)
        return sum(
            "role" in sample.labels
            for metric in exporter.visible_to(None).collect()
            for sample in metric.samples
        )

    assert MAX_SHOWN < series(False, 0) < 100 and 4 * MAX_SHOWN < series(True, 0) < 260
    assert 8 < series(False, 1) - series(False, 0) <= 18


def test_a_programs_own_xid_error_is_no_fault_of_the_device():
    exporter, message = Exporter("n", list), interval({"op": 1})
    message.windows[0].gpus.add(uuid="GPU-1", xid_errors=[{"xid": 13, "count": 2}, {"xid": 79, "count": 1}])
    exporter.observe(message)
    values = {
        sample.name: sample.value
        for metric in exporter.visible_to(None).collect()
        for sample in metric.samples
    }
    assert (values["opprofd_gpu_xid_errors_total"], values["opprofd_gpu_faults_total"]) == (3, 1)


def values(exporter, name, may_see=None):
    samples = (sample for metric in exporter.visible_to(may_see).collect() for sample in metric.samples)
    return [(sample.labels, sample.value) for sample in samples if sample.name == f"opprofd_{name}"]


@pytest.mark.parametrize("ends", ["the trainer", "the attachment", "both"])
def test_a_fault_that_ends_a_job_is_still_scraped_for_a_while(ends):
    now_ns = 0
    exporter, message = (
        Exporter("n", list, lambda: now_ns),
        interval({"op": 1}, last=ends != "the attachment"),
    )
    message.end_reason = "the job ended" * (ends != "the trainer")
    window = message.windows[0]
    window.process.job.id = "4711"
    window.gpus.add(uuid="well", used_by_process=True)
    window.gpus.add(uuid="ill", used_by_process=True)
    window.gpus.add(uuid="ill", lost=True, xid_errors=[{"xid": 79, "count": 1}])
    exporter.observe(message)
    for name in ("gpu_faults_total", "gpu_xid_errors_total", "gpu_lost"):
        ((labels, value),) = values(exporter, name)
        assert (labels["gpu"], labels["training_job"], value) == ("ill", "4711", 1)
        assert values(exporter, name, "a".__eq__) and not values(exporter, name, "b".__eq__)
    assert not values(exporter, "job_processes")
    now_ns += FAULTS_KEPT_NS
    assert not values(exporter, "gpu_faults_total")


def test_series_are_grouped_by_job_and_count_on_when_it_is_learned():
    exporter, message = Exporter("n", list), interval({"op": 10**9})
    message.verdict.outcome = OUTCOME_HUNG
    for job in ("a", "4711"):
        message.windows[0].process.job.CopyFrom(JobId(id=job, user="alice"))
        exporter.observe(message)
    ((labels, seconds),) = values(exporter, "operator_self_seconds_total")
    assert (labels["training_job"], seconds) == ("4711", 2)
    hung = {"host": "n", "attachment": "a", "training_job": "4711", "user": "alice", "outcome": "hung"}
    assert (hung, 1) in values(exporter, "verdict")


def test_a_user_sees_neither_the_node_nor_gpus_that_their_job_is_not_on():
    exporter, message = Exporter("n", lambda: [MetricSample("attachments", (), 2)]), interval({"op": 1})
    message.windows[0].gpus.add(uuid="theirs")
    exporter.observe(message)
    for name in ("attachments", "gpu_lost", "gpu_faults_total"):
        assert values(exporter, name) and not values(exporter, name, "a".__eq__)
    assert values(exporter, "job_processes", "a".__eq__) and not values(exporter, "job_processes", "b".__eq__)


@pytest.mark.parametrize("watched", [True, False])
def test_steps_have_one_count_before_during_and_after_a_trace(watched):
    exporter, ten = Exporter("n", list), {"count": 10, "total_ns": 2 * 10**9}
    for index in range(6):
        message = interval({"op": 1})
        steps = message.windows[0].steps
        steps.backward_passes.CopyFrom(StepTimes(durations=ten))
        if watched:
            steps.loops.add(unit="optimizer step", times={"durations": ten})
        if index in (2, 3):
            steps.counted.CopyFrom(Timing(**ten))
        exporter.observe(message)
        ((_, count),), ((_, seconds),) = (values(exporter, n) for n in ("steps_total", "step_seconds_total"))
        # Without a watchpoint the unit changes, and with it the series.
        assert count == 10 * (1 + (index if watched else index % 2)) == 5 * seconds
