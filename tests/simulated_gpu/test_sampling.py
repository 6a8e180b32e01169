"""What sampling alone says of ordinary loops on a GPU. Each job is profiled once, for all tests.

tests/real_gpu, which CI also runs on the simulation, has the graphs and the idle server.
"""

import functools
import re
from datetime import datetime
from typing import NamedTuple

import pytest

from tests.simulated_gpu.machine import Machine
from tests.support.cli import opprofd, opprofd_json
from tests.support.gpu_jobs import GPU_JOBS
from tests.support.nvml import uuid_of

pytestmark = pytest.mark.matrix

WAIT = "(waiting for the GPU)"
AT_ITS_POWER_CAP = {"throttling": ["sw_power_cap"], "sm_clock_mhz": 1350, "xids": [13, 31, 43]}


class Case(NamedTuple):
    command: str
    machine: dict = {}  # noqa: RUF012
    options: dict = {}  # noqa: RUF012
    readings: dict = {}  # noqa: RUF012


# At half speed, a device stays busy however little CPU its job gets.
CASES = {
    # Its cuda:1 is NVML's first device.
    "item": Case(
        "item.py --device cuda:1",
        {"speeds": [0.5, 0.5]},
        {"env": {"CUDA_VISIBLE_DEVICES": "1,0"}},
        AT_ITS_POWER_CAP,
    ),
    "no_sync": Case("no_sync.py", {"speeds": [0.5, 0.5], "matched_pids": False}),
    "accelerated": Case("accelerated.py", {"speeds": [0.5]}),
    "ddp": Case("ddp.py", {"speeds": [0.5, 0.5], "matched_pids": False}, {"ranks": 2}),
    "slow_loader": Case("slow_loader.py"),
    "launch_bound": Case("launch_bound.py"),
    "hooks": Case("hooks.py"),
}
HEALTHY = ["item", "no_sync", "accelerated", "ddp"]


class Run(NamedTuple):
    report: dict
    recording: object
    step_ends: list
    busy: float

    def rows(self, **wanted):
        own = (row for row in self.report["breakdown"] if row["role"] == "trainer" and not row["rank"])
        return [row for row in own if wanted.items() <= row.items()]

    def share(self, **wanted):
        """Of the time in which it had a core, which a busy machine does not change."""
        total, without_core = (
            sum(row["share"] for row in self.rows(**w)) for w in (wanted, {"activity": "core"})
        )
        return total / (1 - without_core)

    def line(self, **wanted):
        frame = max((row for row in self.rows(**wanted) if row["frame"]), key=lambda row: row["share"])[
            "frame"
        ]
        return source_of(frame)


def source_of(frame):
    return (GPU_JOBS / frame["file"]).read_text().splitlines()[frame["line"] - 1].strip()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    @functools.cache
    def profiled(name):
        case, recording = CASES[name], tmp_path_factory.mktemp(name) / "run.opprof"
        with Machine(**case.machine) as machine:
            machine.override(**case.readings)
            job = machine.start(*case.command.split(), **case.options)
            report = opprofd_json("attach", job.pid, "-d", 5, "-o", recording, env=machine.env)
            start = datetime.fromisoformat(report["start"].replace("Z", "+00:00")).timestamp()
            end = start + report["duration_ms"] / 1000
            return Run(
                report, recording, job.step_ends(start, end), machine.truth(job.pids[0], start).busy_share
            )

    return profiled


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_loop_has_no_finding_and_is_limited_by_the_gpu(run, name):
    report = run(name).report
    assert (report["verdict"]["outcome"], report["findings"]) == ("no_bottleneck", [])
    assert report["limit"]["by"] == "gpu"
    assert report["limit"]["share"] == pytest.approx(run(name).busy, abs=0.06)


@pytest.mark.parametrize("name", [*HEALTHY, "slow_loader"])
def test_the_step_time_is_that_of_the_jobs_own_log(run, name):
    steps, ends = run(name).report["steps"], run(name).step_ends
    assert steps["method"] == "counted"
    # The report does not say which of the period's steps it counted.
    count = min(steps["count"], len(ends)) - 1
    means_ms = [1000 * (last - first) / count for first, last in zip(ends, ends[count:], strict=False)]
    assert 0.98 * min(means_ms) <= steps["mean_ms"] <= 1.02 * max(means_ms)


@pytest.mark.parametrize(
    ("name", "line"),
    [("item", "loss.item()"), ("accelerated", "for number, item in enumerate(")],
)
def test_a_wait_is_for_the_gpu_at_the_line_where_it_surfaces(run, name, line):
    one = run(name)
    assert one.report["operators"][0]["name"] == WAIT
    assert one.share(activity="gpu") > 0.6 and one.line(activity="gpu").startswith(line)
    assert one.share(phase="data", state="running") < 0.25
    assert max((row["share"] for row in one.rows(activity="operator")), default=0) < 0.15


def test_a_launch_on_a_full_queue_is_a_wait(run):
    assert run("no_sync").report["operators"][0]["name"] == WAIT
    assert run("no_sync").share(activity="gpu") > 0.5 > 2 * run("no_sync").share(activity="operator")


def test_a_launch_that_returns_at_once_is_none(run):
    """The loop's `.item()` does wait, and for longer when the simulated device lacks a core."""
    bound = run("launch_bound")
    frames = [row["frame"] for row in bound.rows(activity="gpu") if row["frame"]]
    sync = next((frame for frame in frames if source_of(frame) == "loss.item()"), "none")
    assert bound.share(activity="gpu") - bound.share(activity="gpu", frame=sync) < 0.05


def test_sampling_does_not_tell_a_waiting_collective_from_computing(run):
    assert run("ddp").report["limit"]["may_be_communication"]
    assert "--trace" in run("ddp").report["verdict"]["headline"]
    assert not run("item").report["limit"]["may_be_communication"]


def test_a_slow_loader_comes_first_and_the_wait_for_the_loss_is_not_blamed(run):
    report = run("slow_loader").report
    first = report["findings"][0]
    assert (first["kind"], first["frame"]["function"]) == ("data_loading", "decode")
    assert report["limit"]["by"] == "data"
    assert "gpu_sync" not in [finding["kind"] for finding in report["findings"]]


def test_a_launch_bound_loop_is_told_to_launch_less(run):
    report = run("launch_bound").report
    first = report["findings"][0]
    assert first["kind"] in ("small_operators", "gpu_idle") and "CUDA graphs" in first["advice"]
    assert first["frame"]["function"] == "Block.forward"
    assert any("sooner than the host can launch" in finding["message"] for finding in report["findings"])
    assert report["limit"]["by"] == "host"


def test_a_hook_on_the_autograd_thread_is_the_trainings_own_work(run):
    one = run("hooks")
    first = one.report["findings"][0]
    assert (first["kind"], first["frame"]["function"]) == ("python_overhead", "inspect_gradient")
    assert "gil" not in [finding["kind"] for finding in one.report["findings"]]
    assert one.share(activity="python", phase="backward") > 0.5


def test_a_loop_that_seldom_waits_has_the_gpus_step_time_and_one_that_always_does_is_told(gpu_machine):
    machine = gpu_machine(speeds=[0.5])
    job = machine.start("seldom_sync.py")
    report = opprofd_json("attach", job.pid, "-d", 6, env=machine.env)
    caught_up = job.step_ends()[1::5]
    true_ms = 1000 * (caught_up[-1] - caught_up[0]) / (5 * len(caught_up) - 5)
    assert report["steps"]["mean_ms"] == pytest.approx(true_ms, rel=0.02) and not report["findings"]
    job.tell("stall")
    findings = opprofd_json("attach", job.pid, "-d", 5, env=machine.env)["findings"]
    (finding,) = (finding for finding in findings if finding["kind"] == "gpu_sync")
    assert source_of(finding["frame"]).endswith("# in every step")


def test_a_power_cap_and_a_programs_own_errors_are_shown_but_are_no_fault(run):
    (gpu,) = run("item").report["gpus"]
    assert gpu["throttling"] == {"sw_power_cap": 1}
    assert [error["xid"] for error in gpu["xid_errors"]] == [13, 31, 43]
    assert not run("item").report["findings"]


def test_devices_carry_the_jobs_own_numbers(run):
    def devices(name):
        return [(gpu["device"], gpu["uuid"], gpu["device_level_only"]) for gpu in run(name).report["gpus"]]

    assert devices("item") == [("cuda:1", uuid_of(0), False)]
    assert devices("no_sync") == [("cuda:0", uuid_of(0), True)]
    assert devices("ddp") == [("cuda:0", uuid_of(0), True), ("cuda:1", uuid_of(1), True)]


def test_the_summary_leads_with_the_limit_and_the_device(run):
    shown = opprofd("report", run("item").recording).stdout
    assert re.search(r"^limit: GPU +GPU busy █+ \d+%", shown, re.MULTILINE)
    assert re.search(r"^cuda:1  H100  \d+% .*  tensor cores \d+%  memory load \d+%", shown, re.MULTILINE)
    assert re.search(r"^ON THE HOST .*\nwaiting for the GPU .* ~?item.py:\d+", shown, re.MULTILINE)
