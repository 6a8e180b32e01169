"""The whole command, on jobs and hosts unlike our own."""

import os
import signal

import pytest

from tests.support.cli import opprofd_json, source
from tests.support.disks import small_disk
from tests.support.needs import need_python, need_root, need_tool
from tests.support.running import Running


def watch(pid, enough):
    """The summary, once an interval's report has satisfied `enough`."""
    with Running("attach", pid, "--jsonl", "--json") as attach:
        attach.wait_until(lambda: any(map(enough, attach.reports())), "enough samples")
        attach.finish(signal_number=signal.SIGINT)
        return attach.reports()[-1]


def shows_the_multiply(report):
    return any(row["name"] == "numpy.matmul" for row in report["operators"]) and any(
        row["frame"]["function"] == "multiply" for row in report["lines"]
    )


@pytest.mark.matrix
@pytest.mark.parametrize("version", ["3.8", "3.9", "3.10", "3.11", "3.12", "3.13", "3.14"])
def test_a_job_on_each_python(start_job, version):
    job = start_job("numpy_loop.py", python=need_python(version))
    assert [row["pid"] for row in watch(job.pid, shows_the_multiply)["processes"]] == [job.pid]
    job.finish()


@pytest.mark.privileged
def test_a_job_in_other_pid_and_mount_namespaces(start_job):
    need_root()
    job = start_job("numpy_loop.py", launcher=[need_tool("unshare"), "--pid", "--mount-proc", "--kill-child"])
    assert [row["role"] for row in watch(job.pid, shows_the_multiply)["processes"]] == ["trainer"]
    job.finish()


def test_a_job_under_torchrun(start_job):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]
    job = start_job("torch_family.py", "rank", python_args=torchrun, ready=2)
    report = watch(job.pid, lambda report: len({row["pid"] for row in report["stacks"]}) == 5)
    shape = {(row["role"], row["rank"]) for row in report["processes"]}
    assert shape == {("launcher", None), ("trainer", 0), ("trainer", 1), ("worker", 0), ("worker", 1)}
    job.finish(silent=False)  # torchrun logs


@pytest.mark.privileged
def test_a_full_temporary_folder_costs_no_samples(start_job, tmp_path_factory):
    job = start_job("numpy_loop.py")
    with small_disk(tmp_path_factory.mktemp("full"), "4k") as disk:
        (disk / "filler").write_bytes(bytes(4096))
        report = opprofd_json("attach", job.pid, "-d", "2", env={**os.environ, "TMPDIR": str(disk)})
    assert source(report, "python")["samples"] > 0
    job.finish()
