"""Containers, other users, and hosts that bar perf or ptrace."""

import json
import os
import platform
import shlex

import pytest

from opprofd.daemon.linux import procfs
from opprofd.daemon.sources.native import check
from opprofd.daemon.sources.native.perf.sampler import hides_much
from opprofd.daemon.sources.native.permissions import is_traced
from opprofd.daemon.sources.native.ptrace.standalone.threads import has_schedstat
from opprofd.protos.v1.inspect_pb2 import SOURCE_STATE_DEGRADED, SOURCE_STATE_OFF, SOURCE_STATE_OK
from tests.support.jobs import PATIENCE_S
from tests.support.native import METHODS, Sampling, helpers_of, need_method
from tests.support.needs import need_python, need_root, need_tool

NOBODY = 65534


@pytest.fixture
def observe(start_job):
    def observe(pid, rows, *options):
        observer = start_job("native_observer.py", pid, *options, env={"ROWS": json.dumps(rows)})
        observer.process.wait(PATIENCE_S)
        return json.loads(observer.finish().splitlines()[-1])

    return observe


@pytest.fixture
def start_as_nobody(start_job, open_folder):
    need_root()
    need_method("perf")
    with open("/proc/sys/kernel/perf_event_paranoid") as setting:
        if int(setting.read()) != 2:
            pytest.skip("needs kernel.perf_event_paranoid = 2")

    def start(script, *args, launcher=()):
        drop = [need_tool("setpriv"), f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
        return start_job(
            open_folder / script,
            *args,
            python=need_python("3.12"),
            launcher=[*launcher, *drop],
            env={"PYTHONPATH": str(open_folder)},
        )

    return start


def test_where_perf_is_barred_ptrace_takes_over_and_says_so(start_job, observe):
    job = start_job("numpy_loop.py")
    seen = observe(job.pid, {"numpy.matmul": 1}, "bar-perf")
    assert seen["method"] == "ptrace" and seen["rows"]["numpy.matmul"]
    assert "perf is not permitted" in seen["reason"] and "ptrace" in seen["reason"]
    assert seen["check_state"] == SOURCE_STATE_DEGRADED

    seen = observe(job.pid, {"numpy.matmul": 1}, "bar-perf", "never-pause")
    assert seen["state"] == SOURCE_STATE_OFF and "--never-pause" in seen["reason"] and not seen["rows"]

    seen = observe(job.pid, {"numpy.matmul": 1}, "bar-perf", "bar-ptrace")
    assert seen["state"] == SOURCE_STATE_OFF and "ptrace" in seen["reason"] and seen["remedy"]
    job.finish()


def test_our_own_helper_is_not_taken_for_a_debugger(start_job):
    job = start_job("numpy_loop.py")
    with Sampling(job.pid, "ptrace") as sampling:
        sampling.take(1)
        for tracer, is_debugger in (helpers_of(os.getpid())[-1].pid, False), (job.pid, True), (0, False):
            assert is_traced(procfs.Status(b"Name:\tpython\nTracerPid:\t%d\n" % tracer)) == is_debugger
    job.finish()


def test_a_schedstat_of_zeros_is_not_taken_for_a_clock(tmp_path):
    (tmp_path / "off").write_text("0 0 0\n")
    (tmp_path / "on").write_text("1200 0 1\n")
    assert [name for name in ("off", "on", "missing") if has_schedstat(str(tmp_path / name))] == ["on"]


def test_other_processors_turn_the_source_off(start_job, monkeypatch):
    job = start_job("numpy_loop.py")
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    with Sampling(job.pid) as sampling:
        (status,) = sampling.collect().sources
    assert status.state == check(None).state == SOURCE_STATE_OFF and "aarch64" in status.reason
    job.finish()


@pytest.mark.privileged
def test_another_users_job_is_refused_with_the_remedy(start_job, observe):
    need_root()
    job = start_job("numpy_loop.py")
    seen = observe(job.pid, {"numpy.matmul": 1}, "nobody")
    assert seen["state"] == seen["check_state"] == SOURCE_STATE_OFF
    assert "permission" in seen["reason"] and "job's user" in seen["remedy"]
    job.finish()


def test_hidden_kernel_time_matters_only_as_a_part_of_both_cpu_and_wall_time():
    assert hides_much(hidden_ns=200, cpu_ns=1000, wall_ns=1000)
    assert not hides_much(hidden_ns=200, cpu_ns=1000, wall_ns=12_000)
    assert not hides_much(hidden_ns=200, cpu_ns=4000, wall_ns=1000)


@pytest.mark.privileged
def test_kernel_time_that_unprivileged_perf_drops_gets_a_row(start_as_nobody, observe):
    job = start_as_nobody("named_operators.py", "system_call")
    seen = observe(job.pid, {"(kernel)": 6e8}, "nobody")
    assert seen["method"] == "perf" and "kernel" in seen["check_detail"]
    assert seen["rows"]["(kernel)"] > 0.6 * sum(seen["rows"].values())
    assert any("unprivileged perf" in reason for reason in seen["reasons"])
    job.finish()


@pytest.mark.privileged
def test_page_faults_that_unprivileged_perf_drops_go_to_the_code_that_caused_them(
    start_as_nobody, observe, hazards
):
    job = start_as_nobody("native_hazards.py", "faults", hazards)
    seen = observe(job.pid, {"cblas_sscal": 1e9}, "nobody")
    assert seen["rows"]["cblas_sscal"] > 0.6 * sum(seen["rows"].values())
    assert "cblas_sscal" in seen["with_lines"]
    job.finish()


@pytest.mark.privileged
def test_rings_shrink_to_fit_a_low_memlock_limit(start_as_nobody, observe, hazards):
    job = start_as_nobody("native_hazards.py", "three_threads", hazards)
    seen = observe(job.pid, {"(in libhazards)": 1e9}, "nobody", "no-memlock")
    assert seen["method"] == "perf" and "memory" not in seen["reason"]
    assert seen["rows"].get("(kernel)", 0) < 0.2 * sum(seen["rows"].values()), (
        "lost samples are not kernel time"
    )
    job.finish()


def in_container(start, build, name):
    """Starts a job that sees a library with cblas_sgemm at a path where we see one with cblas_dgemm."""
    outside, inside = build(f"{name}.so", "cblas_dgemm"), build(f"{name}-inside.so", "cblas_sgemm")
    mount = f'mount --bind {shlex.quote(str(inside))} {shlex.quote(str(outside))} && exec "$@"'
    launcher = [need_tool("unshare"), "--mount", "--pid", "--fork", "--kill-child", "sh", "-c", mount, "sh"]
    job = start("native_hazards.py", "named_function", outside, "cblas_sgemm", launcher=launcher)
    with open(f"/proc/{job.pid}/task/{job.pid}/children") as children:
        return job, int(children.read())


@pytest.mark.privileged
@pytest.mark.parametrize("method", METHODS)
def test_names_come_from_the_containers_own_library(start_job, build, method):
    need_root()
    job, pid = in_container(start_job, build, f"lib{method}")
    with Sampling(pid, method) as sampling:
        sampling.take(100)
    assert sampling.share("cblas_sgemm") > 0.8 and not sampling.self_ns["cblas_dgemm"]
    job.finish()


@pytest.mark.privileged
def test_so_they_do_without_privilege(start_as_nobody, build, observe):
    job, pid = in_container(start_as_nobody, build, "libunprivileged")
    assert "cblas_dgemm" not in observe(pid, {"cblas_sgemm": 1e8}, "nobody")["rows"]
    job.finish()


@pytest.mark.privileged
@pytest.mark.parametrize("stand_in", ["fifo", "symlink"])
def test_what_replaces_a_deleted_library_is_not_opened(start_as_nobody, build, observe, stand_in):
    library = build(f"lib{stand_in}.so", "cblas_sgemm")
    job = start_as_nobody("native_hazards.py", "named_function", library, "cblas_sgemm")
    library.unlink()
    if stand_in == "fifo":
        os.mkfifo(library, 0o666)
    else:
        library.symlink_to(build("libdecoy.so", "cblas_dgemm"))
    seen = observe(job.pid, {"(python)": 2e8}, "nobody")
    assert seen["state"] == SOURCE_STATE_DEGRADED and library.name in seen["reason"]
    assert not [name for name in seen["rows"] if "cblas" in name]
    with Sampling(job.pid) as sampling:  # root reaches it through map_files
        sampling.find("cblas_sgemm")
    assert sampling.statuses[-1].state == SOURCE_STATE_OK
    job.finish()
