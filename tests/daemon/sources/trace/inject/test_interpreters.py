"""Loading the agent in the corners of CPython's life."""

import contextlib
import os
import signal

import psutil
import pytest

from opprofd.client.launch import job_environment
from opprofd.common.errors import OpprofdError
from opprofd.daemon.linux import procfs
from opprofd.daemon.sources.trace.inject import connect
from opprofd.daemon.sources.trace.inject.by_ptrace import _run_injector
from opprofd.daemon.sources.trace.inject.injector import Refusal
from opprofd.daemon.targets.target import Target
from tests.support.agent import agent_threads, visit
from tests.support.jobs import JOBS, wait_until
from tests.support.needs import need_python


def pythons(*versions):
    others = (pytest.param(version, marks=pytest.mark.matrix) for version in versions)
    return pytest.mark.parametrize("version", [None, *others])


@pytest.fixture
def start_case(start_job):
    def start(version, *case, **options):
        options |= {"python": need_python(version)} if version else {}
        return start_job("interpreter_cases.py", *case, python_args=["-W", "ignore"], **options)

    return start


@pythons("3.8")
def test_a_subinterpreter_gets_no_agent(start_case, version):
    job = start_case(version, "subinterpreter")
    with pytest.raises(OpprofdError, match="ran no Python"):
        connect(Target(job.pid), 0.5)
    job.tell("leave")
    job.wait_for("left")
    visit(job.pid)
    job.finish()


@pythons("3.8", "3.14")
def test_under_run_only_the_main_interpreter_imports_it(start_case, monkeypatch, version):
    monkeypatch.setenv("PYTHONPATH", str(JOBS))
    job = start_case(version, "subinterpreter", env=job_environment(os.getpid(), trace=True))
    job.tell("leave")
    job.wait_for("left")
    assert visit(job.pid) == "import" and len(agent_threads(job.pid)) == 1
    job.finish()


@pythons("3.13", "3.14")
def test_a_child_that_was_forked_from_a_thread(start_case, version):
    job = start_case(version, "fork_from_thread")
    (child,) = psutil.Process(job.pid).children()
    visit(child.pid)
    job.finish()


@pytest.mark.parametrize(("module", "seconds"), [("_opprofd_agent", 0.3), ("_opprofd_agent.tracing", 2.5)])
def test_a_job_that_exits_while_the_agent_imports_does_not_hang(start_case, module, seconds):
    job = start_case(None, "exit_during_import", module, seconds)
    with contextlib.suppress(OpprofdError):
        connect(Target(job.pid), 10).close()
    job.process.wait(10)
    assert job.finish() == "ready\nexits\n"


@pythons("3.8", "3.14")
def test_a_job_in_its_exit_handlers_gets_no_agent(start_case, version):
    job = start_case(version, "exit_slowly")
    with pytest.raises(OpprofdError, match="cannot be loaded"):
        connect(Target(job.pid), 0.5)
    job.finish()


@pythons("3.8", "3.13")
@pytest.mark.parametrize("case", ["forbid_exec", "at_recursion_limit"])
def test_a_job_that_cannot_begin_our_lines_goes_on(start_case, version, case):
    job = start_case(version, case)
    with pytest.raises(OpprofdError, match="cannot be loaded"):
        connect(Target(job.pid), 0.5)
    wait_until(lambda: job.stderr, "Python's own word on it")
    job.finish(silent=False)


def test_a_wait_under_a_passing_signal_mask_is_no_safe_point(start_case):
    job = start_case(None, "wait_with_other_mask")
    wait_until(lambda: procfs.read_text(f"/proc/{job.pid}/syscall").startswith("130 "), "rt_sigsuspend")
    with pytest.raises(Refusal, match="not safe"):
        _run_injector(0.1, pid=job.pid, start_ticks=Target(job.pid).start_ticks, text="")
    job.process.send_signal(signal.SIGUSR1)
    job.finish()


@pytest.mark.matrix
def test_a_prerelease_is_not_written_to_by_the_offsets_of_the_release(start_case):
    job = start_case("3.14", "prerelease")
    assert visit(job.pid) == "ptrace"
    job.finish()
