"""What `attach` saves, with a real job."""

import contextlib
import json
import signal
import subprocess

import pytest

from opprofd.analysis.loading import load
from opprofd.common.errors import OpprofdError
from tests.support.cli import OPPROFD, opprofd, opprofd_json
from tests.support.disks import small_disk
from tests.support.jobs import PATIENCE_S, wait_until


def saved(path):
    with contextlib.suppress(OpprofdError):
        return [window.sequence for _, window in load([path]).windows()]
    return []


@contextlib.contextmanager
def attached(job, path, *flags):
    command = [*OPPROFD, "attach", str(job.pid), "-o", path, *flags]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def test_the_latest_recording_gives_the_live_summary(start_job, tmp_path):
    job, path = start_job("numpy_loop.py"), tmp_path / "run.opprof"
    with attached(job, path, "--json") as process:
        wait_until(lambda: len(saved(path)) >= 3, "three windows")
        process.send_signal(signal.SIGINT)
        live = json.loads(process.communicate(timeout=PATIENCE_S)[0])
    assert live["stacks"] and opprofd_json("report") == live
    before = path.read_bytes()
    assert "--overwrite" in opprofd("attach", job.pid, "-d", 1, "-o", path, code=2).stderr
    assert path.read_bytes() == before
    job.finish()


def test_a_killed_attach_leaves_all_that_it_had_shown(start_job, tmp_path):
    job, path = start_job("numpy_loop.py"), tmp_path / "run.opprof"
    with attached(job, path, "--jsonl") as process:
        shown = [json.loads(process.stdout.readline()) for _ in range(3)]
    assert saved(path)[:2] == [1, 2]
    assert opprofd_json("report", path)["duration_ms"] >= sum(r["duration_ms"] for r in shown[:2]) - 0.001
    job.finish()


@pytest.mark.privileged
def test_profiling_goes_on_when_the_disk_is_full(start_job, tmp_path):
    job = start_job("numpy_loop.py")
    with small_disk(tmp_path, "16k") as disk:
        result = opprofd("attach", job.pid, "-d", 3, "-o", disk / "run.opprof", "--json")
    assert "the disk is full" in result.stderr and "saved" not in result.stderr
    assert json.loads(result.stdout)["sources"]
    job.finish()
