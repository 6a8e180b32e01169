import os
import re
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

from opprofd.analysis.window import OTHER, end_unix_ns
from opprofd.analysis.window.stacks import decode_stacks
from opprofd.common.units import SECOND
from opprofd.daemon.sources.host import HostSource
from opprofd.daemon.sources.python import gil
from opprofd.daemon.sources.python.formats import MOST_FRAMES
from opprofd.daemon.sources.python.pyspy import PySpy
from opprofd.daemon.sources.python.tally import MOST_ROWS
from opprofd.protos.v1.inspect_pb2 import SOURCE_STATE_DEGRADED, SOURCE_STATE_OFF, SOURCE_STATE_OK
from tests.support.jobs import JOBS, PATIENCE_S, wait_until
from tests.support.needs import need_python, need_root, need_tool
from tests.support.stacks import Following, Sampling, py_spies_under, rows_in

CASES = "stack_cases.py"


def in_state(state):
    return lambda window: window.sources[0].state == state


def sees(function):
    return lambda window: rows_in(function, window)


def resting_tid(job):
    job.wait_for("resting thread")
    return int(re.search(r"resting thread (\d+)", job.stdout)[1])


@pytest.fixture
def spies(monkeypatch):
    """Every py-spy that has been started, by what it looks at."""
    started = {"stacks": [], "gil": []}

    def start_and_note(spy, arguments, start=PySpy.__init__):
        start(spy, arguments)
        started["gil" if "--gil" in arguments else "stacks"].append(spy)

    monkeypatch.setattr(PySpy, "__init__", start_and_note)
    return started


@pytest.fixture
def a_look_in_each_window(monkeypatch):
    monkeypatch.setattr(gil, "_COMPETING_PERIOD_NS", 0)


def cut_after_look_at_the_gil(sampling, spies):
    assert spies["gil"][-1].wait(PATIENCE_S)
    return sampling.cut(0)


def moves_on_exec(python):
    """py-spy keeps reading where it found the interpreter. In Debian's Python that place is fixed."""
    show = (
        "import ctypes; find = ctypes.pythonapi.PyInterpreterState_Main;"
        "find.restype = ctypes.c_void_p; print(find())"
    )
    return len({subprocess.check_output([python, "-c", show]) for _ in range(2)}) == 2


def test_windows_leave_no_gap_and_count_nothing_twice(start_job, spies, monkeypatch):
    def interrupt_once_replaced(spy, interrupt=PySpy.interrupt):
        latest = spies["stacks"][-1]
        assert latest is not spy and b"Sampling process" in latest.output
        interrupt(spy)

    monkeypatch.setattr(PySpy, "interrupt", interrupt_once_replaced)
    job = start_job(CASES, "plain")
    resting_tid(job)
    with Sampling(job.pid) as sampling:
        _, *timed = [sampling.cut() for _ in range(7)]  # the first begins before py-spy does
    for window in timed:
        python = window.python
        assert python.series_start_unix_ns + python.series_duration_ns == end_unix_ns(window)
        assert python.series_start_unix_ns == window.start_unix_ns
        assert len(python.stack_series) == window.sources[0].samples
        for thread in ("MainThread", "resting"):
            wall_ns = sum(row.wall_ns for row in python.stacks if row.thread == thread)
            assert wall_ns == pytest.approx(window.duration_ns, rel=1e-6)
        assert sum(phase.wall_ns for phase in python.phases) == pytest.approx(window.duration_ns, rel=1e-6)
        assert window.sources[0].cost_cpu_ns > 0
    assert sum(row.cpu_ns for row in rows_in("work", *timed)) > 0
    assert {row.cpu_ns for row in rows_in("rest", *timed)} == {0}
    assert not py_spies_under(os.getpid())
    job.finish()


@pytest.mark.matrix
@pytest.mark.parametrize("version", ["3.8", "3.9", "3.10", "3.11", "3.12", "3.13", "3.14"])
def test_each_python_gives_stacks_thread_ids_and_the_gil(start_job, version):
    job = start_job(CASES, "plain", python=need_python(version))
    (target,) = Following(job.pid).targets
    with Sampling(target) as sampling:
        window = sampling.until(
            lambda window: window.python.gil_stacks and rows_in("step", window), "the GIL"
        )
    assert target.process.python_version == version
    assert {(row.tid, row.thread, row.training) for row in window.python.stacks} == {
        (job.pid, "MainThread", True),
        (resting_tid(job), "resting", False),
    }
    assert {row.tid for row in window.python.gil_stacks} == {job.pid}
    frames = decode_stacks(window.stack_table)[rows_in("step", window)[0].stack]
    step = next(frame for frame in frames if frame.function.endswith("step"))
    assert step.function == ("step" if version in ("3.8", "3.9", "3.10") else "Model.step")
    assert step.file == str(JOBS / CASES)
    assert (JOBS / CASES).read_text().split("\n")[step.line - 1].strip() == "spin(0.02)"
    job.finish()


@pytest.mark.privileged
@pytest.mark.matrix
@pytest.mark.parametrize("version", ["3.9", "3.12"])
def test_a_job_in_other_namespaces_with_another_python_at_the_same_path(start_job, tmp_path, version):
    need_root()
    (tmp_path / "bin").mkdir()
    shutil.copy(need_python("3.10"), tmp_path / "bin" / f"python{version}")
    inside = f'mount --bind {need_python(version).parent.parent} {tmp_path} && exec "$@"'
    launcher = [need_tool("unshare"), "--pid", "--mount-proc", "--kill-child", "sh", "-c", inside, "sh"]
    job = start_job(CASES, "plain", python=tmp_path / "bin" / f"python{version}", launcher=launcher)
    (target,) = Following(job.pid).targets
    with Sampling(target) as sampling:
        window = sampling.until(sees("rest"), "stacks")
    (resting,) = {thread.id for thread in psutil.Process(target.pid).threads()} - {target.pid}
    assert resting != resting_tid(job)
    assert {(row.tid, row.thread) for row in window.python.stacks} == {
        (target.pid, "MainThread"),
        (resting, "resting"),
    }
    job.finish()


def test_a_loop_off_the_main_thread_is_the_training_thread(start_job):
    job = start_job(CASES, "off_main")
    with Sampling(job.pid) as sampling:
        sampling.until(lambda window: any(row.training for row in rows_in("work", window)), "the choice")
        later = [sampling.cut() for _ in range(3)]
    assert {row.thread for window in later for row in window.python.stacks if row.training} == {"loop"}
    job.finish()


def test_the_gil_is_watched_closely_while_a_thread_hogs_it(start_job, spies, a_look_in_each_window):
    job = start_job(CASES, "gil_hog")
    with Sampling(job.pid) as sampling:
        sampling.until(lambda window: window.python.gil_observed_ns, "the first look")
        looks = [cut_after_look_at_the_gil(sampling, spies) for _ in range(3)]
    for window in looks:
        assert window.python.gil_observed_ns
        assert rows_in("work", window, table="gil_stacks")
    job.finish()


def test_a_thread_that_never_lets_go_of_the_gil_has_all_of_it(start_job, spies, a_look_in_each_window):
    job = start_job(CASES, "gil_keeper")
    with Sampling(job.pid) as sampling:
        sampling.cut()
        looks = [cut_after_look_at_the_gil(sampling, spies).python for _ in range(4)]
    assert {row.thread for look in looks for row in look.gil_stacks} == {"hog"}
    held_ns = sum(row.wall_ns for look in looks for row in look.gil_stacks)
    assert held_ns == sum(look.gil_observed_ns for look in looks)
    job.finish()


def test_the_gil_is_watched_again_once_a_thread_becomes_busy(start_job):
    job = start_job(CASES, "late_loop")
    with Sampling(job.pid) as sampling:
        first = sampling.until(lambda window: window.python.gil_observed_ns, "a look at the idle job")
        job.tell("go")
        later = sampling.until(lambda window: rows_in("work", window, table="gil_stacks"), "the next look")
    assert later.start_unix_ns - first.start_unix_ns < 20 * SECOND
    job.finish()


def test_the_gil_of_a_free_threaded_python_is_not_looked_for(start_job):
    job = start_job(CASES, "gil_hog")
    (target,) = Following(job.pid).targets
    target.process.python_version = "3.14t"
    with Sampling(target) as sampling:
        sampling.until(sees("work"), "stacks")
        assert not any("--gil" in spy.cmdline() for spy in py_spies_under(os.getpid()))
    job.finish()


def test_brief_threads_are_neither_lost_nor_stretched(start_job):
    def said(what):
        return sum(map(float, re.findall(rf"{what} (\S+)", job.stdout)))

    def converged(_):
        seen_s = sum(row.wall_ns for row in rows_in("briefly", *sampling.windows)) / SECOND
        return said("lived") > 2 and seen_s == pytest.approx(said("lived"), rel=0.2)

    job = start_job(CASES, "brief_threads")
    with Sampling(job.pid, hz=200) as sampling, Sampling(job.pid, HostSource) as host:
        job.tell("go")
        sampling.until(converged, "the sampled time to meet the threads' own", 1)
        job.tell("enough")
        job.wait_for("rested")
        threads = host.cut(0).host_figures.threads
    ended_s = sum(thread.cpu_ns for thread in threads if thread.tid != job.pid) / SECOND
    assert ended_s == pytest.approx(said("used"), rel=0.1, abs=0.02)
    job.finish()


def test_a_process_that_ends_early_in_a_window_is_not_stretched_over_it(start_job):
    job = start_job(CASES, "plain")
    with Sampling(job.pid) as sampling:
        sampling.until_samples(1)
        job.finish()
        wait_until(lambda: not py_spies_under(os.getpid()), "py-spy to notice")
        window = sampling.cut(1, last=True)
    wall_ns = sum(row.wall_ns for row in window.python.stacks if row.thread == "MainThread")
    assert wall_ns <= window.duration_ns - SECOND
    assert window.sources[0].state != SOURCE_STATE_OFF


def test_at_one_hertz_no_window_is_lost(start_job):
    job = start_job(CASES, "plain")
    with Sampling(job.pid, hz=1) as sampling:
        sampling.until_samples(1)
        sampling.cut(0, last=True)
    assert {(status.state, status.dropped) for window in sampling.windows for status in window.sources} == {
        (SOURCE_STATE_OK, 0)
    }
    assert not py_spies_under(os.getpid())
    job.finish()


def test_rows_beyond_the_cap_keep_their_time_in_other(start_job):
    job = start_job(CASES, "many_threads")
    job.wait_for("resting thread")
    with Sampling(job.pid, hz=10) as sampling, Sampling(job.pid, HostSource) as host:
        window = sampling.until(lambda window: window.python.stacks, "stacks", 1)
        figures = host.cut(0).host_figures
    rows = window.python.stacks
    assert len(rows) == MOST_ROWS + 1
    assert rows[-1].thread == OTHER
    assert sum(row.samples for row in rows) == 602 * window.sources[0].samples
    assert figures.thread_count.last == 602
    assert len(figures.threads) < 70
    job.finish()


def test_a_killed_py_spy_costs_one_window_and_says_so(start_job):
    job = start_job(CASES, "plain")
    with Sampling(job.pid) as sampling:
        for spy in py_spies_under(os.getpid()):
            spy.kill()
        (status,) = sampling.cut().sources
        assert (status.state, status.samples) == (SOURCE_STATE_DEGRADED, 0)
        assert "killed" in status.reason
        assert status.dropped > 0
        sampling.until(sees("work"), "sampling to resume")
    job.finish()


def test_a_suspended_py_spy_is_woken_and_its_samples_are_not_stretched(start_job):
    job = start_job(CASES, "plain")
    with Sampling(job.pid) as sampling:
        (spy,) = py_spies_under(os.getpid())
        spy.suspend()
        wait_until(lambda: spy.status() == psutil.STATUS_STOPPED, "py-spy to stop")
        window = sampling.until(in_state(SOURCE_STATE_DEGRADED), "the report", 1)
        assert "suspended" in window.sources[0].reason
        assert window.sources[0].dropped and not window.python.stacks
        sampling.until(sees("work"), "sampling to resume")
    job.finish()


def test_a_rate_that_py_spy_cannot_reach_is_reported_and_its_samples_are_kept(start_job):
    job = start_job(CASES, "plain")
    with Sampling(job.pid, hz=200_000) as sampling:
        window = sampling.until(lambda one: "could not keep up" in one.sources[0].reason, "the report", 1.5)
    assert rows_in("work", window)
    job.finish()


def test_a_stopped_job_is_read_and_stays_stopped(start_job):
    job = start_job(CASES, "plain")
    process = psutil.Process(job.pid)
    process.suspend()
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED, "the job to stop")
    with Sampling(job.pid) as sampling, Sampling(job.pid, HostSource) as host:
        sampling.until(sees("plain"), "stacks")
        figures = host.until(lambda window: window.host_figures.stopped_ns, "stopped time", 0.1).host_figures
    assert figures.stopped_ns == figures.observed_ns
    assert process.status() == psutil.STATUS_STOPPED
    os.kill(job.pid, signal.SIGCONT)
    job.finish()


@pytest.mark.external
def test_a_job_under_strace_is_found_and_read(start_job):
    job = start_job(CASES, "plain", launcher=[need_tool("strace"), "-f", "-o", os.devnull])
    (target,) = Following(job.pid).targets
    with Sampling(target) as sampling:
        sampling.until(lambda one: rows_in("work", one) and one.sources[0].state == SOURCE_STATE_OK, "stacks")
    job.finish()


def test_after_exec_the_failures_are_counted_and_sampling_resumes(start_job):
    if not moves_on_exec(sys.executable):
        pytest.skip("needs a Python that is loaded at a random address")
    job = start_job(CASES, "calls_exec", "numpy_loop.py")
    following = Following(job.pid)
    (target,) = following.targets
    began = time.monotonic()
    with Sampling(target, hz=200) as sampling:
        job.tell("exec")
        job.wait_for("ready", 2)
        # However slow the machine, at most a quarter of the window lies before the exec.
        window = sampling.cut(max(1.5, 3 * (time.monotonic() - began)))
        (status,) = window.sources
        assert status.state == SOURCE_STATE_DEGRADED
        assert "exec" in status.reason
        assert status.failed > status.samples
        assert sum(row.wall_ns for row in window.python.stacks) < window.duration_ns / 2
        sampling.until(sees("multiply"), "the new program")
    wait_until(lambda: following.shape() and target.process.framework == "numpy", "the new label")
    assert target.process.name == "numpy_loop.py"
    job.finish()


@pytest.mark.matrix
def test_a_python_at_a_fixed_address_is_read_straight_through_exec(start_job):
    python = need_tool("/usr/bin/python3")
    if moves_on_exec(python):
        pytest.skip("needs a system Python at a fixed address, such as Debian's")
    job = start_job(CASES, "calls_exec", CASES, "plain", python=python)
    began = time.monotonic()
    with Sampling(job.pid, hz=200) as sampling:
        job.tell("exec")
        job.wait_for("ready", 2)
        window = sampling.cut(max(1.5, 9 * (time.monotonic() - began)))
    assert window.sources[0].state == SOURCE_STATE_OK
    assert sum(row.wall_ns for row in rows_in("work", window)) > 0.75 * window.duration_ns
    job.finish()


def test_a_stack_too_deep_for_py_spy_is_named_and_sampling_resumes(start_job):
    job = start_job(CASES, "deep", 5000)
    with Sampling(job.pid) as sampling:
        (status,) = sampling.cut(0).sources
        assert status.state == SOURCE_STATE_OFF
        assert "4,096 frames" in status.reason
        job.tell("return")
        sampling.until(sees("work"), "sampling to resume")
    job.finish()


def test_a_deep_stack_keeps_both_its_ends(start_job):
    job = start_job(CASES, "deep", 1000)
    with Sampling(job.pid, hz=20) as sampling:
        window = sampling.until(sees("wait_for"), "stacks")
    stack = decode_stacks(window.stack_table)[rows_in("wait_for", window)[0].stack]
    assert len(stack) == MOST_FRAMES
    assert stack[1].function == "deep"
    job.finish()


def test_a_mapped_file_whose_name_is_not_utf8_is_named(start_job):
    job = start_job(CASES, "maps_odd_file")
    (target,) = Following(job.pid).targets
    with Sampling(target) as sampling, Sampling(target, HostSource) as host:
        (status,) = sampling.cut(0).sources
        assert host.cut(0).host_figures.rss_bytes.last > 0
    assert status.state == SOURCE_STATE_OFF
    assert "not UTF-8" in status.reason
    assert status.remedy.endswith(r"caf\xe9.bin")
    job.finish()


def test_a_deleted_libpython_is_named(start_job, tmp_path):
    show = "print(open('/proc/self/maps').read())"
    library = re.search(
        r"/\S*/libpython3\.\S*", subprocess.check_output([sys.executable, "-c", show], text=True)
    )
    if library is None:
        pytest.skip("needs a Python that is linked against libpython")
    copy = shutil.copy(library[0], tmp_path)
    job = start_job(CASES, "plain", env={"LD_PRELOAD": copy})
    os.unlink(copy)
    with Sampling(job.pid) as sampling:
        (status,) = sampling.cut(0).sources
    assert status.state == SOURCE_STATE_OFF
    assert "deleted or replaced" in status.reason
    job.finish()
