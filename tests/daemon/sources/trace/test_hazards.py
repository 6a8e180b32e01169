"""What a job may do during a window, and the ways in which a request yields nothing."""

import os
import re

import pytest

from opprofd.common.units import SECOND
from opprofd.protos.v1.common_pb2 import ROLE_TRAINER, ROLE_WORKER
from opprofd.protos.v1.inspect_pb2 import SOURCE_STATE_DEGRADED, SOURCE_STATE_OFF
from tests.support.jobs import JOBS, Job
from tests.support.tracing import Tracing, calls_of, line_of, said

SCRIPT = "traced_torch.py"


@pytest.fixture(scope="module")
def job():
    shared = Job(SCRIPT, "hazards")
    try:
        yield shared
        shared.finish()
    finally:
        shared.kill()


def cut_short(job, word, **options):
    """The window during which the job did what `word` means, and a check that tracing works afterwards."""
    job.tell(word)
    with Tracing(job.pid, on_request=True, **options) as tracing:
        tracing.tracer.request()
        tracing.until_captures()
        (capture,) = tracing.captures
        assert any(capture.partial_reason in reason for reason in tracing.reasons)
        tracing.until_steps(6)
        tracing.tracer.request()
        tracing.until_captures(2)
    assert not tracing.captures[1].partial_reason
    assert not job.stderr
    return capture


@pytest.mark.parametrize(("word", "calls"), [("profile", 2), ("profile_elsewhere", 1)])
def test_the_jobs_own_profiler_takes_over_whole(job, word, calls):
    earlier = len(said(job, "own"))
    assert cut_short(job, word).partial_reason == "the job's own profiler started"
    assert said(job, "own")[earlier:] == [calls]


def test_a_profiler_that_was_warming_up_before_we_came_is_left_alone(job):
    earlier = len(said(job, "own"))
    job.tell("warm_up")
    job.wait_for("warming")
    with Tracing(job.pid) as tracing:
        tracing.until_reason("the job's own profiler is running")
        assert not tracing.captures
        job.tell("record")
        tracing.until_captures()
    assert said(job, "own")[earlier:] == [2]


def test_a_forked_worker_is_not_profiled(job):
    assert cut_short(job, "fork").partial_reason == "the job forked"
    assert said(job, "workers") == [[False, False]]


def test_a_compilation_ends_the_window(job):
    assert cut_short(job, "compile").partial_reason == "torch.compile began to compile"


def test_a_step_that_never_ends_is_bounded_in_time(job):
    job.tell("slow")
    with Tracing(job.pid, tracer_options={"longest_step_ns": SECOND}) as tracing:
        tracing.until(lambda: "released" in job.stdout and tracing.captures, "the window's end")
    assert tracing.captures[0].partial_reason == "a step took too long"


def test_a_flood_of_events_is_bounded(job):
    assert cut_short(job, "flood").partial_reason == "it reached the limit on events"


def test_a_loader_of_very_many_calls_leaves_room_for_the_steps(start_job):
    script = "traced_loader.py"
    job = start_job(script)
    with Tracing(job.pid, steps=3) as tracing:
        window = tracing.until_captures()
    job.finish()
    assert window.traced.steps == 3 and not tracing.captures[0].partial_reason
    for operator, text in ("sin", "for batch in"), ("tanh", "batch @ weights"):
        rows = [(call.cpu.count, line) for call, _, line in calls_of(window, f"aten::{operator}")]
        assert rows == [(3, line_of(script, text))]
    assert {line for _, _, line in calls_of(window, "aten::arange")} == {line_of(script, "torch.arange")}


def test_what_a_signal_handler_raises_reaches_the_job(job):
    job.tell("alarm")
    with Tracing(job.pid) as tracing:
        job.wait_for("alarmed")
        tracing.until_captures()


def test_a_debugger_keeps_its_trace_function(job):
    job.tell("debug")
    job.wait_for("toggled")
    with Tracing(job.pid) as tracing:
        tracing.until_reason("a debugger")
    job.tell("debug")
    job.wait_for("toggled", 2)


def test_nsight_without_cuda_says_so(job):
    with Tracing(job.pid, nsight=True) as tracing:
        tracing.until_reason("has not loaded CUDA")


@pytest.mark.parametrize(("word", "code"), [("exit", 7), ("raise", 1)])
def test_a_job_that_ends_in_a_window_still_delivers_it(start_job, word, code):
    job = start_job(SCRIPT, "ending")
    job.tell(word)
    with Tracing(job.pid) as tracing:
        job.await_end()
    assert job.process.wait() == code
    assert tracing.reasons == {f"the job ended during a traced window: it exited with code {code}"}
    assert [capture.partial_reason for capture in tracing.captures] == ["the job ended"]
    files = re.findall(r'File "(.*)", line', job.stderr)
    assert all(file == str(JOBS / SCRIPT) or "/site-packages/torch/" in file for file in files)
    assert job.stderr.endswith("ZeroDivisionError: division by zero\n") if word == "raise" else not job.stderr


def test_a_job_that_vanishes_in_a_window_is_a_failure_with_its_cause(start_job):
    job = start_job(SCRIPT, "ending")
    job.tell("vanish")
    with Tracing(job.pid) as tracing:
        job.await_end()
    lost = "the job ended during a traced window, before it could save the trace"
    assert tracing.reasons == {lost + ": it exited with code 0"}


def test_a_thread_that_ends_in_a_window_keeps_its_operators(start_job):
    job = start_job(SCRIPT, "thread_ends")
    with Tracing(job.pid) as tracing:
        traced = tracing.until_captures().traced
    job.finish()
    assert tracing.captures[0].partial_reason == "the training thread ended"
    assert {row.name: row.cpu.count for row in traced.operators}["aten::tanh"] == traced.steps == 1


def test_a_job_without_a_framework_says_so_and_a_worker_is_not_touched(start_job):
    job = start_job("numpy_loop.py")
    threads = len(os.listdir(f"/proc/{job.pid}/task"))
    with Tracing(job.pid, role=ROLE_WORKER) as tracing:
        tracing.pause()
        assert not tracing.total.sources and len(os.listdir(f"/proc/{job.pid}/task")) == threads
        tracing.start()
        tracing.targets[0].process.role = ROLE_TRAINER
        tracing.until_asked()
    (status,) = tracing.windows[-1].sources
    assert status.state == SOURCE_STATE_DEGRADED and "has not imported PyTorch" in status.reason
    job.finish()


def test_an_agent_that_cannot_be_loaded_turns_the_source_off(start_job):
    job = start_job("numpy_loop.py")
    with Tracing(job.pid) as first:
        first.until_asked()
        with Tracing(job.pid) as second:
            second.until_reason("another opprofd")
    assert second.windows[-1].sources[0].state == SOURCE_STATE_OFF
    job.finish()
