"""What only a real GPU can show about tracing. Run with `pytest -m gpu -s` to see the step times."""

import os
import subprocess
import sys

import psutil
import pytest

from opprofd.common.units import MS, SECOND
from tests.support.cli import OPPROFD
from tests.support.jobs import wait_until
from tests.support.tracing import Tracing, calls_of, line_of, said

pytestmark = pytest.mark.gpu

SCRIPT = "traced_cuda.py"


def need_cuda(check):
    if not os.path.exists("/dev/nvidiactl") or subprocess.run([sys.executable, "-c", check]).returncode:
        pytest.skip("needs an NVIDIA GPU, and the framework with CUDA")


@pytest.fixture
def start(start_job):
    need_cuda("import torch; assert torch.cuda.is_available()")
    return lambda style, **options: start_job(SCRIPT, style, **options)


def test_kernels_have_their_operator_their_time_and_their_line(start):
    job = start("matmul")
    with Tracing(job.pid) as tracing:
        window = tracing.until_captures()
    job.finish()
    kernels = window.traced.kernels
    attributed_ns = sum(row.gpu.total_ns for row in kernels if not row.operator.startswith("("))
    assert attributed_ns >= 0.99 * sum(row.gpu.total_ns for row in kernels) > 0
    ((forward, line),) = [
        (call, line) for call, _, line in calls_of(window, "aten::mm") if call.phase == "forward"
    ]
    assert forward.gpu_ns / forward.cpu.count / MS == pytest.approx(said(job, "matmul_ms")[0], rel=0.1)
    assert (
        {line for _, _, line in calls_of(window, "aten::mm")}
        == {line}
        == {line_of(SCRIPT, "hidden @ weights")}
    )


def test_twenty_windows_lose_nothing_in_silence_and_change_nothing(start):
    job = start("matmul")
    with Tracing(job.pid, steps=3, every_ns=SECOND) as tracing:
        tracing.until_captures(5)
        early_bytes = psutil.Process(job.pid).memory_info().rss
        tracing.until_captures(20)
        assert psutil.Process(job.pid).memory_info().rss - early_bytes < 64 * 2**20
    job.finish()
    whole = [w.traced for w in tracing.windows if w.traced.steps == 3 and not w.traced.losses]
    assert len({sum(row.gpu.count for row in traced.kernels) for traced in whole}) == 1
    assert said(job, "identical") == [True]


@pytest.mark.parametrize("teardown", ["0", "1"])
def test_a_lasting_slowdown_of_a_launch_bound_loop_is_reported(start, teardown):
    job, step_ms = start("launch_bound", env={"TEARDOWN_CUPTI": teardown}), {}

    def measure(when):
        job.tell(f"measure{len(step_ms)}")
        job.wait_for("step_ms", len(step_ms) + 1)
        step_ms[when] = said(job, "step_ms")[-1]

    measure("before")
    with subprocess.Popen([*OPPROFD, "attach", str(job.pid), "--jsonl"], stdout=subprocess.PIPE) as sampler:
        sampler.stdout.readline()
        measure("sampling")
        sampler.terminate()
        sampler.communicate()
    with Tracing(job.pid, steps=10_000) as tracing:
        tracing.until_open()
        measure("tracing")
        tracing.pause()
        tracing.start()
        tracing.until_steps(100)
    measure("detached")
    job.finish()
    print(step_ms)
    assert step_ms["detached"] < 1.15 * step_ms["before"] or any("slower since" in r for r in tracing.reasons)


def test_a_graphs_kernels_are_under_no_operator(start):
    job = start("graph")
    with Tracing(job.pid) as tracing:
        kernels = tracing.until_captures().traced.kernels
    job.finish()
    assert {row.operator for row in kernels if "erf" in row.name} == {"(CUDA graph)"}


def test_the_jobs_own_profiler_is_whole_after_ours_and_after_a_killed_daemon(start):
    job = start("own_profiler")
    with Tracing(job.pid) as tracing:
        assert tracing.until_captures().traced.kernels
    command = [*OPPROFD, "attach", str(job.pid), "--trace", "--trace-steps", "10000", "--jsonl"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as client:
        for _ in range(4):
            client.stdout.readline()
        family = [*psutil.Process(client.pid).children(), client]
        for process in family:
            process.kill()
    with Tracing(job.pid) as tracing:
        assert tracing.until_captures().traced.kernels
    job.finish(silent=False)
    before, after = said(job, "kernels")
    assert before == after > 0


def test_a_job_that_exits_in_a_window_keeps_its_exit_code(start):
    job = start("own_profiler")
    job.tell("exit")
    with Tracing(job.pid) as tracing:
        assert wait_until(job.process.poll, "the job's end") == 7
    assert tracing.total.traced.kernels


def test_two_windows_of_jax(start_job):
    need_cuda("import jax; assert jax.default_backend() == 'gpu'")
    job = start_job("traced_jax.py")
    job.tell("import")
    with Tracing(job.pid, gpu=True, every_ns=SECOND) as tracing:
        tracing.until(
            lambda: sum(bool(window.traced.kernels) for window in tracing.windows) >= 2, "two windows"
        )
    job.finish(silent=False)
