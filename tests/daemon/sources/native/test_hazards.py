"""Jobs that are easy to harm or to miscount."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from opprofd.daemon.linux import procfs
from opprofd.daemon.sources import native
from opprofd.daemon.sources.base import Plan
from opprofd.daemon.targets.target import Target
from opprofd.protos.v1.inspect_pb2 import SOURCE_STATE_DEGRADED, SOURCE_STATE_OFF, SOURCE_STATE_OK
from tests.support.jobs import wait_until
from tests.support.native import METHODS, Sampling, helpers_of
from tests.support.needs import need_tool

SPIN = "(in libhazards)"
pytestmark = pytest.mark.external  # a C compiler
by_method = pytest.mark.parametrize("method", METHODS)


@by_method
def test_waits_that_do_not_retry_are_never_interrupted(start_job, hazards, method):
    job = start_job("native_hazards.py", "waits", hazards)
    with Sampling(job.pid, method, hz=5000) as sampling:
        sampling.take(600)
    assert "interrupted 0 times" in job.finish()


@pytest.mark.parametrize("call", ["epoll_wait", "sendfile", "io_uring_enter"])
def test_a_thread_that_is_stopped_inside_a_wait_goes_back_into_it(start_job, hazards, call):
    job = start_job("native_hazards.py", "long_wait", hazards, call)
    process = psutil.Process(job.pid)
    job.wait_for("waiting")
    if "unavailable" in job.stdout:
        pytest.skip(f"needs {call}")
    wait_until(lambda: process.status() == psutil.STATUS_SLEEPING, "the wait")
    stop_once = (
        "from standalone.ptrace import *; seize({0}); interrupt({0}, {0})\nwhile not release_one(): pass"
    )
    folder = Path(native.__file__).parent / "ptrace"
    subprocess.run([sys.executable, "-c", stop_once.format(job.pid)], cwd=folder, check=True)
    wait_until(lambda: process.status() == psutil.STATUS_SLEEPING or "returned" in job.stdout, "the outcome")
    assert "returned" not in job.stdout


def test_a_sleeping_thread_is_never_stopped(start_job, hazards):
    job, busy = (start_job("native_hazards.py", case, hazards) for case in ("replaced", "spin"))
    main_thread = psutil.Process(job.pid)
    with Sampling(job.pid, "ptrace") as sampling, Sampling(busy.pid, "ptrace") as other:
        sampling.take(50)
        switches = main_thread.num_ctx_switches()
        sampling.take(200)
        other.take(50)
        assert main_thread.num_ctx_switches() == switches
        assert len(helpers_of(os.getpid())) == 1
    job.finish()
    busy.finish()


def test_signals_that_arrive_during_a_stop_are_passed_on(start_job, hazards):
    job = start_job("native_hazards.py", "signals", hazards)
    with Sampling(job.pid, "ptrace", hz=2000) as sampling:
        sampling.take(600)
    job.finish()


@by_method
def test_a_thread_in_uninterruptible_sleep_holds_nothing_up(start_job, hazards, method):
    job = start_job("native_hazards.py", "vfork", hazards)
    with Sampling(job.pid, method) as sampling:
        job.wait_for("blocking")
        sampling.collect()
        sampling.take(300)
    assert sampling.share(SPIN) > 0.8
    job.finish()


@by_method
def test_a_stopped_job_stays_stopped(start_job, hazards, method):
    job = start_job("native_hazards.py", "spin", hazards)
    process = psutil.Process(job.pid)
    with Sampling(job.pid, method, hz=2000) as sampling:
        for _ in range(5):
            process.resume()
            sampling.take(20)
            process.suspend()
            wait_until(lambda: process.status() == psutil.STATUS_STOPPED, "the stop")
        sampling.until(lambda: not any(status.samples for status in sampling.statuses[-3:]), "quiet")
    assert process.status() == psutil.STATUS_STOPPED
    process.resume()
    job.finish()


@by_method
def test_under_strace_only_ptrace_is_off_and_only_for_that_long(start_job, hazards, method):
    job = start_job("native_hazards.py", "spin", hazards)
    command = [need_tool("strace"), "-o", os.devnull, "-p", str(job.pid)]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as strace:
        assert b"attached" in strace.stderr.readline()
        with Sampling(job.pid, method) as sampling:
            try:
                sampling.until(lambda: sampling.samples or sampling.statuses[-1].failed, "an attempt")
            finally:
                strace.terminate()
            status = sampling.statuses[-1]
            sampling.take(100)
    if method == "ptrace":
        assert status.state == SOURCE_STATE_OFF and "strace" in status.reason
    else:
        assert status.samples
    job.finish()


@by_method
def test_short_lived_threads_are_neither_lost_nor_stretched(start_job, hazards, method):
    job = start_job("native_hazards.py", "short_threads", hazards)
    with Sampling(job.pid, method, hz=100) as sampling:
        job.tell("go")
        job.wait_for("used")
        sampling.collect(go_on=False)
    used_ns = int(re.search(r"used (\d+)", job.finish())[1])
    assert 0.9 < sampling.self_ns.total() / used_ns < 1.25
    assert sampling.self_ns[SPIN] > 0.6 * used_ns


@by_method
def test_the_busy_thread_is_found_among_500(start_job, hazards, method):
    job = start_job("native_hazards.py", "idle_crowd", hazards)
    with Sampling(job.pid, method) as sampling:
        sampling.until(lambda: sampling.self_ns[SPIN] > 5e8, "the busy thread")
    job.finish()


@pytest.mark.privileged
def test_more_busy_threads_than_rings_is_reported(start_job, hazards):
    job = start_job("native_hazards.py", "busy_crowd", hazards)
    with Sampling(job.pid, "perf") as sampling:
        sampling.until(
            lambda: any("many threads" in status.reason for status in sampling.statuses), "the report"
        )
        sampling.find(SPIN, "(unsampled)")
    job.finish()


@by_method
def test_sampling_goes_on_after_exec_and_counts_nothing_twice(start_job, hazards, method):
    job = start_job("native_hazards.py", "replaced", hazards)
    process = psutil.Process(job.pid)
    with Sampling(job.pid, method) as sampling:
        sampling.find(SPIN)
        job.tell("exec")
        job.wait_for("ready", 2)
        sampling.find("numpy.matmul")
        before_s = sum(process.cpu_times()[:2])
        sampling.collect()
        sampling.windows.clear()
        sampling.take(500)
        assert sampling.self_ns.total() / 1e9 < 1.5 * (sum(process.cpu_times()[:2]) - before_s)
    assert sampling.share("numpy.matmul") > 0.8
    job.finish()


def test_threads_that_are_seized_during_exec_are_let_go(start_job, hazards):
    job = start_job("native_hazards.py", "replaced_again_and_again", hazards, 12)
    with Sampling(job.pid, "ptrace", hz=5000) as sampling:
        sampling.take(20)
        job.tell("exec")
        job.wait_for("settled")
        sampling.collect()
        sampling.windows.clear()
        sampling.find(SPIN)
        sampling.take(200)
    job.finish()


@by_method
def test_a_stack_at_the_very_top_of_the_address_space_is_sampled(start_job, hazards, method):
    without_aslr = [need_tool("setarch"), "--addr-no-randomize"]
    if subprocess.run([*without_aslr, "true"], capture_output=True).returncode:
        pytest.skip("needs to be allowed to turn off address randomisation")
    job = start_job("native_hazards.py", "spin", hazards, launcher=without_aslr)
    with Sampling(job.pid, method) as sampling:
        sampling.until(lambda: sampling.self_ns.total() > 3e8, "some work")
    assert sampling.self_ns[SPIN] > 0.5 * sampling.self_ns.total()
    job.finish()


@by_method
def test_the_last_samples_outlive_the_job(start_job, hazards, method):
    job = start_job("native_hazards.py", "spin", hazards)
    process = psutil.Process(job.pid)
    with Sampling(job.pid, method) as sampling:
        sampling.find(SPIN)
        sampling.windows.clear()
        goal_s = process.cpu_times().user + 0.5
        wait_until(lambda: process.cpu_times().user > goal_s, "more work")
        job.finish()
        assert sampling.collect().sources[0].state != SOURCE_STATE_OFF
        assert sampling.self_ns[SPIN] and not sampling.collect(go_on=False).native.operators


@by_method
def test_pausing_and_changing_the_rate_leave_nothing_behind(start_job, hazards, method):
    job = start_job("native_hazards.py", "spin", hazards)

    def footprint():
        held = [
            name for name in open_files() if re.search(f"perf_event|opprofd-notes|^/proc/{job.pid}/", name)
        ]
        return held + [t for t in threading.enumerate() if "native" in t.name] + helpers_of(os.getpid())

    with Sampling(job.pid, method, hz=20) as sampling:
        sampling.plan = Plan(native_hz=1000)
        sampling.take(300)
        assert footprint() and sampling.self_ns[SPIN] < 10e6 * sampling.samples
        sampling.collect(go_on=False)
        wait_until(lambda: not footprint(), "everything to be released")
        sampling.source.start(sampling.plan)
        sampling.take(100)
        sampling.source.close()
    wait_until(lambda: not footprint(), "everything to be released")
    job.finish()


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_the_job_runs_on_when_the_helper_is_hit_while_it_holds_a_thread(start_job, hazards, blow):
    job = start_job("native_hazards.py", "spin", hazards)
    process = psutil.Process(job.pid)

    def catch_in_the_act():
        for helper in helpers_of(os.getpid()):
            with contextlib.suppress(psutil.NoSuchProcess):  # its watchdog may be quicker than we are
                for _ in range(100):
                    helper.suspend()
                    time.sleep(0.002)
                    if (helper.status(), process.status()) == (
                        psutil.STATUS_STOPPED,
                        psutil.STATUS_TRACING_STOP,
                    ):
                        helper.send_signal(blow)
                        return helper
                    helper.resume()
                    time.sleep(0.001)
        return None

    with Sampling(job.pid, "ptrace", hz=5000) as sampling:
        sampling.take(50)
        helper = wait_until(catch_in_the_act, "a stop")
        wait_until(lambda: not is_alive(helper), "the helper's end")
        sampling.until(lambda: SOURCE_STATE_DEGRADED in {s.state for s in sampling.statuses}, "the report")
        sampling.take(100)
        sampling.until(lambda: sampling.statuses[-1].state == SOURCE_STATE_OK, "recovery")
    job.finish()


def test_the_job_runs_on_when_the_daemon_is_stopped_and_then_killed(start_job, hazards):
    job = start_job("native_hazards.py", "spin", hazards)
    daemon = start_job("native_observer.py", job.pid, "ptrace", env={"ROWS": '{"never": 1}'})
    daemon.wait_for("sampled")
    process, (helper,) = psutil.Process(job.pid), helpers_of(daemon.pid)
    os.killpg(daemon.pid, signal.SIGSTOP)
    goal_s = process.cpu_times().user + 1
    wait_until(lambda: process.cpu_times().user > goal_s, "the job to go on")
    daemon.process.kill()
    wait_until(lambda: not is_alive(helper), "the helper to leave")
    job.finish()


def open_files():
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            yield os.readlink(f"/proc/self/fd/{fd}")


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_process_that_is_still_freeing_its_memory_is_no_failure():
    program = (
        "import mmap; m = mmap.mmap(-1, 1 << 29); m[::4096] = bytes(1 << 17); print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdin=-1, stdout=-1) as child:
        child.stdout.readline()
        with contextlib.closing(native.NativeSource(Target(child.pid))) as source:
            source.start(Plan())  # the first start is slow
            child.kill()
            while not (stat := procfs.read_stat(child.pid)).ended:
                if stat.is_leaving:
                    source.start(Plan())
        assert child.wait() == -signal.SIGKILL
