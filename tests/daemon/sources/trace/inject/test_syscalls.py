"""A job whose C code does not retry a system call is either entered unnoticed or left alone."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from opprofd.common.errors import OpprofdError
from opprofd.daemon.linux import procfs
from opprofd.daemon.sources.trace.inject import connect
from opprofd.daemon.sources.trace.inject.by_ptrace import _run_injector
from opprofd.daemon.sources.trace.inject.injector.syscalls import sleeping_in
from opprofd.daemon.sources.trace.inject.injector.tracee import Tracee
from opprofd.daemon.sources.trace.inject.lock_waits import selector_wait
from opprofd.daemon.targets.target import Target
from tests.support.agent import visit
from tests.support.jobs import JOBS, PATIENCE_S, wait_until
from tests.support.needs import need_python, need_tool

FAILING = ["epoll_wait", "epoll_pwait", "sigtimedwait", "semtimedop", "read", "recv", "accept"]
INJECTIONS = 10
STOPS = 300


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("native") / "fragile_calls.so"
    flags = ["-O1", "-shared", "-fPIC", "-pthread"]
    subprocess.run([need_tool("gcc"), *flags, "-o", path, JOBS / "fragile_calls.c"], check=True)
    return path


@pytest.fixture
def start_calling(start_job, library):
    return lambda call, timeout_ms: start_job("fragile_calls.py", library, call, timeout_ms)


def inject(job, how):
    command = [sys.executable, "-I", JOBS.parent / "support" / "injecting.py", str(job.pid), str(how)]
    return int(subprocess.check_output(command, timeout=PATIENCE_S))


def refusal(job):
    with pytest.raises(OpprofdError, match=r"waits in \w+, which a stop could make fail") as raised:
        connect(Target(job.pid), 0.5)
    return raised.value


def sleeps(job):
    return procfs.read_status(job.pid).numbers("voluntary_ctxt_switches")[0]


@pytest.mark.parametrize("call", [*FAILING, "masked", "io_getevents", "zeros", "getrandom"])
def test_a_call_that_a_stop_lands_in_is_restarted(start_calling, call):
    job = start_calling(call, 1)
    for _ in range(STOPS):
        tracee = Tracee(job.pid)
        tracee.stop()
        tracee.detach()
        time.sleep(0.0005)
    job.finish()


@pytest.mark.parametrize("call", FAILING)
def test_a_job_that_goes_in_and_out_of_a_call_takes_every_text(start_calling, call):
    job = start_calling(call, 1)
    inject(job, INJECTIONS)
    visit(job.pid)
    assert job.finish() == f"ready\nmarks {INJECTIONS}\n"


@pytest.mark.parametrize("call", ["epoll_wait", "poll"])
def test_the_call_is_restarted_though_the_injector_dies(start_calling, call):
    job = start_calling(call, 20)
    assert inject(job, "die") > 25
    job.finish()


def test_a_long_wait_is_left_alone(start_calling):
    jobs = [start_calling(call, 600_000) for call in FAILING if call != "semtimedop"]  # that outlives a kill
    for job in jobs:
        wait_until(lambda job=job: sleeping_in(job.pid), "the wait")
    before = list(map(sleeps, jobs))
    with ThreadPoolExecutor(2) as pool:
        assert all("opprofd run --trace" in error.remedy for error in pool.map(refusal, jobs))
    assert list(map(sleeps, jobs)) == before


@pytest.mark.parametrize("call", ["write", "waitall", "io_getevents"])
def test_a_job_that_is_often_in_a_call_that_may_return_short_is_left_alone(start_calling, call):
    job = start_calling(call, 1)
    refusal(job)
    job.finish()


def test_the_stop_that_wakes_a_lock_spares_a_thread_that_has_gone_on_to_another_call(start_calling):
    job = start_calling("epoll_wait", 600_000)
    call, before = wait_until(lambda: sleeping_in(job.pid), "the wait"), sleeps(job)
    futex = call._replace(number=202)
    assert not _run_injector(0, pid=job.pid, start_ticks=Target(job.pid).start_ticks, wait=futex)["woken"]
    assert sleeps(job) == before


@pytest.mark.parametrize("version", [None, pytest.param("3.8", marks=pytest.mark.matrix)])
def test_an_event_loop_is_entered_in_a_long_wait_and_its_timer_is_not_put_off(start_job, version):
    job = start_job("waiting_main.py", "asyncio", python=need_python(version) if version else sys.executable)
    target = Target(job.pid)
    wait = wait_until(lambda: selector_wait(target), "the wait")
    with ThreadPoolExecutor() as pool:
        method = pool.submit(visit, job.pid)
        # Python has called again, for the time that was left. A restart would repeat the first timeout.
        wait_until(lambda: (sleeping_in(job.pid) or wait).arguments[3] < wait.arguments[3], "the stop")
        job.tell("wake")
        assert method.result() == "ptrace"
    job.finish()
