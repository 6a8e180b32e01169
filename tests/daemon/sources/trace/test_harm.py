"""Tracing holds nothing of the job's, leaves nothing in it, and does not cost it its memory."""

import contextlib
import json
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support.cli import OPPROFD, opprofd_json
from tests.support.jobs import JOBS
from tests.support.needs import need_module, need_root, need_torch_python
from tests.support.tracing import Tracing, calls_of, line_of, said

SCRIPT = "harm.py"
BACK_TO_BACK = {"record": 3, "repeat": 0}


def test_dtensor_parameters_are_swapped_anywhere_and_keep_their_shapes_and_lines(start_job):
    job = start_job(SCRIPT, "swaps")
    with Tracing(job.pid, steps=2) as tracing:
        tracing.until(lambda: tracing.captures or job.process.poll() is not None, "a window")
    job.finish()
    assert said(job, "restored") == [True]
    assert not tracing.captures[0].partial_reason and tracing.captures[0].steps == 2
    products = {(str(shapes[1]), line) for _, shapes, line in calls_of(tracing.total, "aten::addmm")}
    assert products == {
        ("[5, 8]", line_of(SCRIPT, "return reference(")),
        ("[4, 8]", line_of(SCRIPT, "def step():") + 1),
    }


def test_dropped_objects_are_freed_at_once_and_not_mistaken_for_their_successors(start_job):
    job = start_job(SCRIPT, "dropped_objects")
    with Tracing(job.pid, steps=5) as tracing:
        window = tracing.until_captures()
    job.finish()
    assert said(job, "noticed") == [[]]
    layers = {(call.module, shapes[2][1]) for call, shapes, _ in calls_of(window, "aten::addmm")}
    assert layers == {("Linear", 8), ("Other", 3)}


@pytest.mark.parametrize(
    ("seconds", "caveat", "sines", "shapes"),
    [(0, "transforms are left out", False, [8]), (0.1, "shapes are not recorded", True, None)],
)
def test_the_inputs_of_transforms_are_not_kept(start_job, seconds, caveat, sines, shapes):
    job = start_job(SCRIPT, "transforms", seconds)
    with Tracing(job.pid, schedule={"record": 2, "repeat": 2}) as tracing:
        tracing.until_captures(2)
    job.finish()
    assert said(job, "kept") == [[False]]
    assert any(caveat in reason for reason in tracing.reasons)
    events = list(tracing.events(tracing.captures[1]))
    assert any(event.name == "aten::sin" for event in events) == sines
    product = next(event for event in events if event.name == "aten::addmm")
    assert (json.loads(product.shapes)[0] if product.shapes else None) == shapes


@pytest.mark.parametrize(
    ("framework", "stride"), [("torch", 13), pytest.param("paddle", 401, marks=pytest.mark.matrix)]
)
def test_a_signal_handler_may_raise_anywhere_in_a_window(start_job, framework, stride):
    need_module(framework)
    job = start_job("raising_anywhere.py", framework, stride)
    job.finish(silent=framework == "torch")
    ((tries, harmful),) = said(job, "tries")
    assert tries > 50 and not harmful


@pytest.mark.matrix
@pytest.mark.parametrize("use", ["loop", "forward"])
def test_a_job_that_uses_locals_on_python_3_10(use):
    command = [need_torch_python("3.10"), JOBS / "uses_locals.py", use]
    report = opprofd_json("run", "--trace", "--", *command)
    assert report["tracing"]["steps"] > 0


@pytest.mark.parametrize(
    ("case", "ending"),
    [
        ("plain", "kill"),
        ("plain", "suspend"),
        ("plain", "slow_save"),
        ("own_hook", "kill"),
        ("put_back", "kill"),
    ],
)
def test_nothing_is_left_however_opprofd_ends(start_job, case, ending):
    job = start_job(SCRIPT, "leftovers", case)
    command = [*OPPROFD, "attach", str(job.pid), "--trace", "--trace-steps", "10000"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as tool:
        job.wait_for("open")
        ours = [psutil.Process(tool.pid), *psutil.Process(tool.pid).children(recursive=True)]
        try:
            if ending == "slow_save":
                tool.terminate()
                job.wait_for("saving")
                tool.wait()
                job.tell("save")
            else:
                send(ours, signal.SIGSTOP)  # so that none has time to ask for the window
                if ending == "kill":
                    send(ours, signal.SIGKILL)
            job.wait_for("clean")
        finally:
            send(ours, signal.SIGKILL)
    assert ("saving" in job.finish()) == (ending == "slow_save")


def send(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def test_every_step_of_a_sweep_is_counted(start_job):
    job = start_job(SCRIPT, "sweep")
    with Tracing(job.pid, schedule=BACK_TO_BACK) as tracing:
        tracing.until_asked()
        job.tell("go")
        job.wait_for("went")
    job.finish()
    total = tracing.total
    assert total.steps.counted.count == 16 * 10 - 1  # the first began before we came
    assert total.traced.steps == sum(call.cpu.count for call, _, _ in calls_of(total, "aten::addmm"))


def test_windows_do_not_swell_the_heap(start_job):
    job = start_job(SCRIPT, "large_tensors")
    with Tracing(job.pid, schedule=BACK_TO_BACK) as tracing:
        tracing.until_captures(4)
    job.finish()
    bare, traced = said(job, "peak_mb")
    assert traced < 1.2 * bare


@pytest.mark.privileged
def test_tracing_backs_off_near_the_cgroups_memory_limit(start_job):
    need_root()
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    parent = f"memory{own['memory']}" if "memory" in own else own[""]
    job = start_job(SCRIPT, "ballast")
    group = Path(f"/sys/fs/cgroup/{parent}/opprofd-test-{job.pid}")
    group.mkdir()
    try:
        limit = group / ("memory.limit_in_bytes" if "memory" in own else "memory.max")
        if not limit.exists():
            pytest.skip("needs the memory controller to be enabled below this cgroup")
        limit.write_text(str(600 * 2**20))  # what the job has taken so far stays charged to its old cgroup
        (group / "cgroup.procs").write_text(str(job.pid))
        with Tracing(job.pid) as tracing:
            tracing.until_reason("a window gave no trace: the job is near its cgroup's memory limit")
            tracing.until(lambda: "the job is near its cgroup's memory limit" in tracing.reasons, "a refusal")
            assert not tracing.captures
            job.tell("free")
            tracing.until_captures()
        job.finish()
    finally:
        job.kill()
        group.rmdir()
