"""Loading the agent into a job whose main thread only waits for the one that works."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from opprofd.common.errors import OpprofdError
from opprofd.daemon.sources.trace.inject import connect
from opprofd.daemon.sources.trace.inject.by_ptrace import _run_injector
from opprofd.daemon.sources.trace.inject.injector.syscalls import sleeping_in
from opprofd.daemon.sources.trace.inject.lock_waits import lock_wait
from opprofd.daemon.targets.target import Target
from tests.support.agent import visit
from tests.support.jobs import wait_until
from tests.support.needs import need_python

VERSIONS = ["3.8", "3.9", "3.10", "3.11", "3.12", "3.13", "3.14"]
PYTHONS = [None, *(pytest.param(version, marks=pytest.mark.matrix) for version in VERSIONS)]


def start_waiting(start_job, how, version=None):
    return start_job("waiting_main.py", how, **({"python": need_python(version)} if version else {}))


@pytest.mark.parametrize("version", PYTHONS)
def test_the_agent_gets_in_and_the_wait_goes_on(start_job, version):
    jobs = [start_waiting(start_job, how, version) for how in ("join", "long join", "event", "shutdown")]
    for job in jobs:
        wait_until(lambda job=job: lock_wait(Target(job.pid)), "the wait")
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(visit, [job.pid for job in jobs])) == ["ptrace"] * len(jobs)
    assert [job.finish() for job in jobs] == ["ready\n"] * len(jobs)


def wake(target, wait):
    return _run_injector(0, pid=target.pid, start_ticks=target.start_ticks, wait=wait)["woken"]


@pytest.mark.parametrize("version", [None, pytest.param("3.14", marks=pytest.mark.matrix)])
def test_a_wait_that_is_woken_again_and_again_times_out_neither_early_nor_never(start_job, version):
    job = start_waiting(start_job, "timeout", version)
    target, woken = Target(job.pid), []

    def timed_out_though_woken():
        wait = sleeping_in(job.pid)
        woken.append(bool(wait) and wake(target, wait))
        time.sleep(0.2)
        return any(woken) and "timed out" in job.stdout

    wait_until(timed_out_though_woken, "the timeout")
    job.finish()


def test_a_wait_in_other_code_is_not_interrupted(start_job):
    job = start_waiting(start_job, "c")
    target = Target(job.pid)
    wait = wait_until(lambda: sleeping_in(job.pid), "the wait")
    assert lock_wait(target) is None
    assert not wake(target, wait)  # the injector's own check is enough
    with pytest.raises(OpprofdError, match="ran no Python"):
        connect(target, 1)
    assert job.finish() == "ready\n"
