"""What is said of a job that ends while it is traced. test_trace_hazards.py has the ends within a window."""

import os
import platform
import signal
import sys

import pytest

from opprofd.analysis.report import build_report
from opprofd.analysis.window.merge import merge_all
from opprofd.daemon.targets.exits import ExitCode
from opprofd.daemon.targets.target import Target
from opprofd.protos.v1.inspect_pb2 import SOURCE_STATE_DEGRADED, SOURCE_STATE_OFF, SOURCE_STATE_OK
from tests.support.cli import opprofd, source
from tests.support.jobs import JOBS
from tests.support.made_windows import blank
from tests.support.running import Running
from tests.support.tracing import Tracing

TELLS_AFTER_REAPING = tuple(map(int, platform.release().split(".")[:2])) >= (6, 15)


def last_status(tracing):
    (status,) = tracing.windows[-1].sources
    return status.state, status.reason


def test_the_exit_code_of_a_zombie_and_of_a_reaped_process(start_job):
    job = start_job("agent_host.py")
    code = ExitCode(Target(job.pid))
    job.process.terminate()
    job.await_end()
    assert code.read() == -signal.SIGTERM
    job.process.wait()
    assert code.read() == (-signal.SIGTERM if TELLS_AFTER_REAPING else None)
    code.close()


def test_an_end_during_loading(start_job):
    job = start_job("waiting_main.py", "c")  # it runs no Python, so the loading lasts
    with Tracing(job.pid) as tracing:
        job.process.terminate()
        job.await_end()
    reason = "the job ended while the agent was being loaded: it was killed by SIGTERM"
    assert last_status(tracing) == (SOURCE_STATE_OFF, reason)


def test_attach_tells_of_an_end_during_loading(start_job):
    job = start_job("waiting_main.py", "c")
    with Running("attach", job.pid, "--trace", "--jsonl") as attach:
        attach.wait_for_reports(1)
        job.process.kill()
        attach.finish()
        status = source(attach.reports()[-1], "trace")
        assert status["reason"].startswith("the job ended while the agent was being loaded")
        assert status["reason"].endswith("killed by SIGKILL")
        assert "for longer" not in attach.stdout.splitlines()[-1] + attach.stderr


def test_run_tells_of_an_end_in_a_window(tmp_path):
    (tmp_path / "exit").touch()
    job = [sys.executable, JOBS / "traced_torch.py", "ending"]
    result = opprofd("run", "--trace", "--", *job, env=os.environ | {"JOB_FOLDER": str(tmp_path)}, code=7)
    printed = " ".join((result.stdout + result.stderr).split())
    assert not TELLS_AFTER_REAPING or "during a traced window: it exited with code 7" in printed
    assert "the job ended" in printed and "for longer" not in printed


def test_an_end_before_the_first_window(start_job):
    job = start_job("traced_torch.py", "ending")
    with Tracing(job.pid, schedule={"skip_first": 10**6, "record": 1}) as tracing:
        tracing.until_steps(20)
        tracing.until_asked()
        job.process.kill()
        job.await_end()
    reason = "the job ended before any step was traced: it was killed by SIGKILL"
    assert last_status(tracing) == (SOURCE_STATE_DEGRADED, reason)
    assert not tracing.windows[-1].sources[0].remedy


@pytest.mark.parametrize("killed", [False, True])
def test_an_end_between_windows_is_no_alarm(start_job, killed):
    job = start_job("traced_torch.py", "ending")
    with Tracing(job.pid, every_ns=3600 * 10**9) as tracing:
        tracing.until_captures()
        job.process.kill() if killed else job.tell("stop")
        job.await_end()
    reason = "the job ended outside the traced windows: it was killed by SIGKILL" if killed else ""
    assert last_status(tracing) == (SOURCE_STATE_OK, reason)


def test_the_report_tells_of_the_end_before_a_reason_that_held_longer():
    windows = [blank(1).window, blank(2).window]
    for window, reason, duration_ns in zip(windows, ("no step", "the job ended: so"), (9, 1), strict=True):
        window.sources.add(name="trace", state=SOURCE_STATE_DEGRADED, reason=reason, duration_ns=duration_ns)
    assert [row.reason for row in build_report([merge_all(windows)]).sources] == ["the job ended: so"]
