import os
import re
from pathlib import Path

import psutil
import pytest

from opprofd.common.units import SECOND
from opprofd.daemon.linux.cgroup import cpu_folders
from opprofd.daemon.sources.host import ENDED_THREADS, HostSource
from tests.support.jobs import wait_until
from tests.support.needs import need_root
from tests.support.stacks import Following, Sampling

CASES = "stack_cases.py"


def cpu_s(windows):
    return sum(one.host_figures.user_cpu_ns + one.host_figures.system_cpu_ns for one in windows) / SECOND


def test_figures_agree_with_psutil_and_show_waiting_for_a_core(start_job):
    job, rival = start_job(CASES, "plain"), start_job(CASES, "plain")
    for pid in (job.pid, rival.pid):
        for thread in psutil.Process(pid).threads():
            os.sched_setaffinity(thread.id, {min(os.sched_getaffinity(0))})
    process = psutil.Process(job.pid)
    least_s = sum(process.cpu_times()[:2])
    with Sampling(job.pid, HostSource) as host:
        most_s = sum(process.cpu_times()[:2])
        host.until(lambda _: cpu_s(host.windows) > 0.5, "CPU time")
        before_s = sum(process.cpu_times()[:2])
        figures = host.cut(0).host_figures
        after_s = sum(process.cpu_times()[:2])
    assert before_s - most_s - 0.03 <= cpu_s(host.windows) <= after_s - least_s + 0.03
    assert figures.rss_bytes.last == pytest.approx(process.memory_info().rss, rel=0.2)
    assert figures.file_rss_bytes.last == pytest.approx(process.memory_info().shared, rel=0.2)
    assert figures.usable_cores.last <= 1
    assert figures.thread_count.last == 2
    main = [row for one in host.windows for row in one.host_figures.threads if row.tid == job.pid]
    assert sum(row.cpu_ns for row in main) / SECOND == pytest.approx(cpu_s(host.windows), abs=0.05)
    assert sum(row.run_queue_ns for row in main) > 0
    assert not any(one.host_figures.stopped_ns for one in host.windows)
    job.finish()
    rival.finish()


def test_a_process_that_has_given_up_its_memory_keeps_its_last_size(start_job, monkeypatch):
    """It does so for a moment while it exits, which is too short to catch at will."""
    job = start_job(CASES, "plain")
    with Sampling(job.pid, HostSource) as host:
        assert host.cut(0).host_figures.rss_bytes.last > 0
        nothing = psutil.Process().memory_info()._replace(rss=0)
        monkeypatch.setattr(psutil.Process, "memory_info", lambda _: nothing)
        assert not host.cut(0).host_figures.rss_bytes.weight_ns
    job.finish()


def test_a_reaped_process_keeps_its_cpu_time_up_to_its_last_reading(start_job):
    job = start_job(CASES, "plain")
    following = Following(job.pid)
    (target,) = following.targets
    with Sampling(target, HostSource) as host:
        following.shape()
        first = target.last_cpu_reading
        wait_until(
            lambda: following.shape() and target.last_cpu_reading.cpu_ns > first.cpu_ns + SECOND / 5, "work"
        )
        job.finish()
        window = host.cut(0, last=True)
    assert cpu_s([window]) > 0.2
    assert [row.name for row in window.host_figures.threads] == [ENDED_THREADS]
    assert not window.host_figures.HasField("rss_bytes")


@pytest.mark.privileged
def test_a_real_quota_and_its_throttling(start_job):
    need_root()
    folders = cpu_folders(Path("/proc/self/cgroup").read_text())
    if not folders or not os.access(folders[0], os.W_OK):
        pytest.skip("needs a writable cpu cgroup")
    job = start_job(CASES, "plain")
    group = Path(folders[0]) / f"opprofd-test-{job.pid}"
    group.mkdir()
    try:
        limits = [file for file in group.iterdir() if re.fullmatch(r"cpu\.(max|cfs_quota_us)", file.name)]
        if not limits:
            pytest.skip("needs the cpu controller to be enabled below this cgroup")
        limits[0].write_text("5000")
        (group / "cgroup.procs").write_text(str(job.pid))
        with Sampling(job.pid, HostSource) as host:
            figures = host.until(lambda one: one.host_figures.throttled_ns > 0, "throttling").host_figures
        assert figures.usable_cores.last == 0.05
        job.finish()
    finally:
        job.kill()
        group.rmdir()
