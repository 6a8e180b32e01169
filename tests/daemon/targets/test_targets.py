import os
import re
import subprocess
import sys

import psutil
import pytest

from opprofd.common.errors import NotFoundError, UsageError
from opprofd.daemon.sources.python.snapshot import take_snapshot
from opprofd.daemon.targets.job import JobWatcher
from opprofd.daemon.targets.target import Target
from tests.support.jobs import JOBS, wait_until
from tests.support.needs import need_root, need_tool
from tests.support.stacks import Following

CASES = "stack_cases.py"
SHELL = ["sh", "-c", '"$@"; exit $?', "sh"]
TWO_RANKS = {("launcher", None): 1, ("trainer", 0): 1, ("trainer", 1): 1, ("worker", 0): 1, ("worker", 1): 1}


@pytest.fixture
def sleeper():
    process = subprocess.Popen(["sleep", "600"])
    yield process
    process.kill()
    process.wait()


def assert_ranks_as_the_job_says(job, following):
    said = {int(pid): int(rank) for pid, rank in re.findall(r"pid (\d+) is rank (\d+)", job.stdout)}
    assert {target.pid: target.process.rank for target in following.of_role("trainer")} == said
    assert all(
        said[worker.process.parent_pid] == worker.process.rank for worker in following.of_role("worker")
    )


def test_the_job_is_found_under_a_shell_and_labelled_without_its_arguments(start_job):
    variables = {"SLURM_PROCID": "5", "SLURM_LOCALID": "1", "SLURM_NTASKS": "8", "SLURM_JOB_ID": "77"}
    job = start_job(
        "numpy_loop.py", "--token=secret", launcher=SHELL, python_args=["-uX", "utf8"], env=variables
    )
    following = Following(job.pid)
    (process,) = (target.process for target in following.targets)
    assert following.shape() == {("trainer", 5): 1}
    assert (process.parent_pid, process.local_rank, process.world_size) == (job.pid, 1, 8)
    assert (process.name, process.framework) == ("numpy_loop.py", "numpy")
    assert process.python_version == "{}.{}".format(*sys.version_info)
    assert re.fullmatch(r"\d+\.\d+.*", process.framework_version)
    assert process.labels["user"] == psutil.Process().username()
    assert "slurm_job" in process.labels
    assert "secret" not in str(process)
    with pytest.raises(NotFoundError, match="leave out --no-children"):
        JobWatcher([job.pid], take_snapshot, children=False)
    assert not following.watcher.finished()
    job.finish()
    assert following.watcher.finished()


def test_a_thread_id_names_its_process(start_job):
    job = start_job(CASES, "plain")
    tid = max(thread.id for thread in psutil.Process(job.pid).threads() if thread.id != job.pid)
    assert [target.pid for target in Following(tid, job.pid).targets] == [job.pid]
    job.finish()


def test_a_bad_pid_has_its_cause_named(sleeper):
    with pytest.raises(NotFoundError, match=r"\(sleep\) is not Python, and has no Python process under it"):
        JobWatcher([sleeper.pid], take_snapshot)
    sleeper.kill()
    os.waitid(os.P_PID, sleeper.pid, os.WEXITED | os.WNOWAIT)
    with pytest.raises(NotFoundError, match="zombie"):
        JobWatcher([sleeper.pid], take_snapshot)
    sleeper.wait()
    with pytest.raises(NotFoundError, match="there is no process"):
        JobWatcher([sleeper.pid], take_snapshot)
    with pytest.raises(NotFoundError, match="opprofd itself"):
        JobWatcher([os.getpid()], take_snapshot)
    with pytest.raises(UsageError):
        JobWatcher([0], take_snapshot)


@pytest.mark.privileged
def test_a_reused_pid_is_not_mistaken_for_the_job():
    """In a PID namespace of its own, where clone3 can ask for a particular PID."""
    need_root()
    launcher = [need_tool("unshare"), "--pid", "--mount-proc", "--kill-child"]
    result = subprocess.run(
        [*launcher, sys.executable, JOBS / "reuse_pid.py"], capture_output=True, text=True
    )
    assert result.stdout == "reused True alive False new [] finished True\n", result.stderr


def test_a_python_that_starts_later_is_waited_for_and_outlives_its_shell(tmp_path):
    script = f'read go; "{sys.executable}" "{JOBS / CASES}" plain >/dev/null & read go'
    environment = {**os.environ, "JOB_FOLDER": str(tmp_path)}
    with subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE, env=environment, bufsize=0) as shell:
        try:
            following = Following(shell.pid, wait_for_python=True)
            assert not following.shape()
            assert not following.watcher.finished()
            shell.stdin.write(b"\n")
            following.await_shape({("trainer", None): 1})
            shell.communicate(b"\n")
            assert following.shape()
            assert not following.watcher.finished()
        finally:
            (tmp_path / "stop").touch()
    wait_until(following.watcher.finished, "the job to end")


@pytest.mark.parametrize(("method", "helpers"), [("fork", 0), ("spawn", 1), ("forkserver", 2)])
def test_workers_are_told_from_multiprocessings_helpers(start_job, method, helpers):
    job = start_job(CASES, "pool", method)
    following = Following(job.pid)
    following.await_shape(
        {("trainer", None): 1, ("worker", None): 2, **({("other", None): helpers} if helpers else {})}
    )
    assert {target.process.name for target in following.of_role("worker")} == {CASES}
    assert [target.pid for target in Following(job.pid, children=False).targets] == [job.pid]
    job.finish()


def test_workers_are_followed_as_they_come_and_go(start_job):
    job = start_job(CASES, "brief_workers")
    following = Following(job.pid)
    wait_until(lambda: following.shape() and len(following.of_role("worker")) >= 5, "five workers")
    assert len({target.pid for target in following.targets}) == len(following.targets)
    assert [target.pid for target in following.of_role("trainer")] == [job.pid]
    job.finish()


def test_torchrun_is_a_launcher_and_workers_have_their_trainers_rank(start_job):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]
    job = start_job("torch_family.py", "rank", python_args=torchrun, ready=2)
    following = Following(job.pid)
    assert following.shape() == TWO_RANKS
    assert_ranks_as_the_job_says(job, following)
    assert {target.process.framework for target in following.targets} == {"torch"}
    assert Following(job.pid, ranks={1}).shape() == {("trainer", 1): 1, ("worker", 1): 1}
    with pytest.raises(NotFoundError, match=r"no process of rank 7 .*are 0, 1"):
        JobWatcher([job.pid], take_snapshot, ranks={7})
    job.finish(silent=False)  # torchrun logs


def test_spawned_ranks_are_numbered_in_the_order_of_their_start(start_job):
    job = start_job("torch_family.py", "spawn", ready=0)
    early = Following(job.pid, ranks={1}, wait_for_python=True)
    job.wait_for("ready", 2)
    following = Following(job.pid)
    assert following.shape() == {**TWO_RANKS, ("other", None): 1}
    assert_ranks_as_the_job_says(job, following)
    early.await_shape({("trainer", 1): 1, ("worker", 1): 1})
    job.finish()


def test_a_data_worker_from_a_fork_server_has_its_trainers_rank(start_job):
    job = start_job("torch_family.py", "forkserver", env={"RANK": "3"})
    assert Following(job.pid).shape() == {("trainer", 3): 1, ("worker", 3): 1, ("other", None): 2}
    job.finish()


def test_a_python_wrapper_is_a_launcher(start_job):
    wrapper = [sys.executable, "-c", "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:]))"]
    job = start_job("numpy_loop.py", launcher=wrapper)
    following = Following(job.pid)
    assert following.shape() == {("launcher", None): 1, ("trainer", None): 1}
    assert following.of_role("launcher")[0].pid == job.pid
    job.finish()


def test_a_target_knows_that_it_has_ended(sleeper):
    target = Target(sleeper.pid)
    assert target.alive()
    sleeper.kill()
    os.waitid(os.P_PID, sleeper.pid, os.WEXITED | os.WNOWAIT)
    assert not target.alive()
