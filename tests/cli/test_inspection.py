"""`ps`, `check` and `dump`, and what `attach` makes of whole jobs and of missing permissions."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import psutil
import pytest

from opprofd.daemon.linux import procfs
from tests.support.cli import Served, opprofd, opprofd_json, source
from tests.support.jobs import JOBS, wait_until
from tests.support.needs import need_python, need_root, need_tool
from tests.support.stacks import py_spies_under

CASES = "stack_cases.py"
ODD_NAME = 'a;b "c"\n训练 \x1b[31m[bold]</script>'
NOBODY = 65534


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def is_tied(spy):
    """A daemon that is stopped in the instant after a start has not tied py-spy to itself yet."""
    flags = "".join(procfs.Status(procfs.read(spy.pid, "fdinfo/0")).words("flags")) or "0"
    return bool(int(flags, 8) & os.O_ASYNC)


def functions(row):
    return [frame["function"].rpartition(".")[2] for frame in row["frames"]]


@pytest.fixture(scope="module")
def daemon():
    with Served() as served:
        yield served


def test_ps_lists_a_job_but_not_opprofd(start_job, daemon):
    job = start_job(CASES, "pool", "fork")
    address = ("--address", daemon.address)
    attachment = opprofd("attach", job.pid, "--no-children", "--background", *address).stdout.strip()
    rows = {row["pid"]: row for row in opprofd_json("ps", *address)["processes"]}
    opprofd("detach", attachment, *address)
    workers = [row for row in rows.values() if row["parent_pid"] == job.pid]
    assert (rows[job.pid]["name"], rows[job.pid]["attachable"]) == (CASES, True)
    assert rows[job.pid]["attachment_id"] == attachment
    assert [(row["name"], row["attached"]) for row in workers] == [(CASES, False)] * 2
    assert daemon.pid not in rows
    assert any(
        line.split()[0] == str(job.pid) and CASES in line for line in opprofd("ps").stdout.splitlines()
    )
    job.finish()


def test_check_of_the_host_and_of_a_job(start_job, daemon):
    job = start_job("numpy_loop.py")
    host = opprofd_json("check", "--address", daemon.address)["checks"]
    assert [row["name"] for row in host][:5] == ["access", "python", "native", "host", "nvml"]
    assert not any("internal error" in row["detail"] for row in host)
    rows = {row["name"]: row for row in opprofd_json("check", job.pid, "--address", daemon.address)["checks"]}
    assert {rows[name]["state"] for name in ("job", "access", "python", "host")} == {"ok"}
    assert "numpy_loop.py" in opprofd("check", job.pid).stdout
    assert "opprofd itself" in opprofd("check", daemon.pid, code=1).stderr
    job.finish()


def test_dump_groups_identical_stacks_across_the_job(start_job, daemon):
    job = start_job(CASES, "pool", "spawn")
    dump = opprofd_json("dump", job.pid, "--address", daemon.address)
    assert sorted(row["role"] for row in dump["processes"]) == ["other", "trainer", "worker", "worker"]
    assert "pool" in functions(dump["groups"][0])
    assert dump["groups"][0]["threads"][0]["tid"] == job.pid
    job.finish()

    job = start_job(CASES, "many_threads")
    groups = opprofd_json("dump", job.pid, "--address", daemon.address)["groups"]
    assert len({thread["tid"] for group in groups for thread in group["threads"]}) == 602
    assert max(len(group["threads"]) for group in groups) > 500
    assert len(opprofd("dump", job.pid).stdout.splitlines()) < 80
    job.finish()


def test_dump_spans_daemons_and_names_one_that_is_down(start_job, daemon):
    job = start_job(CASES, "plain")
    address = ("--address", daemon.address)
    attachment = opprofd("attach", job.pid, "--background", *address).stdout.strip()
    dump = opprofd_json("dump", *address, "--address", "unix:" + str(daemon.folder / "none"))
    opprofd("detach", attachment, *address)
    assert job.pid in [row["pid"] for row in dump["processes"]]
    assert len(dump["failed_nodes"]) == 1
    assert "no job was named" in opprofd("dump", code=2).stderr
    job.finish()


def test_odd_names_are_intact_in_json_and_inert_on_screen(start_job, daemon, tmp_path):
    script = tmp_path / "\x1b[31m[bold]\n训练.py"
    shutil.copy(JOBS / CASES, script)
    job = start_job(script, "odd_names")
    address = ("--address", daemon.address)
    groups = opprofd_json("dump", job.pid, *address)["groups"]
    (odd,) = (group for group in groups if group["threads"][0]["name"] == ODD_NAME)
    assert ("=" + ODD_NAME, ODD_NAME + ".py") in [
        (frame["function"], frame["file"]) for frame in odd["frames"]
    ]
    assert ODD_NAME in {row["thread"] for row in opprofd_json("attach", job.pid, "-d", 2, *address)["stacks"]}
    for command in (["dump", job.pid], ["check", job.pid], ["ps"]):
        shown = opprofd(*command, *address).stdout
        assert r"\x1b[31m[bold]" in shown
        assert "\x1b" not in shown
    job.finish()


def test_attach_keeps_the_samples_of_brief_workers(start_job):
    job = start_job(CASES, "brief_workers")

    def attach():
        report = opprofd_json("attach", job.pid, "-d", 5, "--rate", 100)
        rows = [row for row in report["stacks"] if "briefly" in functions(row)]
        return len({row["pid"] for row in rows}) >= 2 and (report, rows)

    report, rows = wait_until(attach, "the samples of two workers")
    processes = {row["pid"]: row for row in report["processes"]}
    for pid in {row["pid"] for row in rows}:
        assert processes[pid]["role"] == "worker"
        assert sum(row["wall_ms"] for row in rows if row["pid"] == pid) <= processes[pid]["duration_ms"]
    job.finish()


def test_a_job_never_profiles_the_opprofd_under_it():
    script = '"$1" "$2" plain >/dev/null & "$1" -m opprofd attach $$ -d 2 --json; kill $!'
    command = ["sh", "-c", script, "sh", sys.executable, JOBS / CASES]
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "JOB_FOLDER": folder}
        shown = subprocess.run(command, capture_output=True, text=True, check=True, env=environment).stdout
    assert [row["name"] for row in json.loads(shown)["processes"]] == [CASES]


@pytest.mark.parametrize("stopped_first", [False, True])
def test_a_killed_daemon_leaves_no_py_spy_behind(start_job, stopped_first):
    job = start_job(CASES, "plain")
    with Served() as served:
        opprofd("attach", job.pid, "--background", "--address", served.address)
        wait_until(lambda: any(map(is_tied, py_spies_under(served.pid))), "py-spy")
        served.process.send_signal(signal.SIGSTOP)
        spies = list(filter(is_tied, py_spies_under(served.pid)))
        for spy in spies if stopped_first else ():
            with contextlib.suppress(psutil.NoSuchProcess):
                spy.suspend()
        served.process.kill()
        assert spies
        wait_until(lambda: all(map(gone, spies)), "py-spy to end", timeout=60)
    job.finish()


@pytest.fixture
def as_nobody():
    """Runs opprofd as nobody, with an interpreter that any user may run."""
    need_root()
    python = need_python("{}.{}".format(*sys.version_info))
    roots = [JOBS.parent.parent / root for root in ("daemon", "client", "protos")]
    paths = os.pathsep.join(map(str, [*roots, sysconfig.get_path("purelib")]))
    with tempfile.TemporaryDirectory() as home:
        os.chown(home, NOBODY, NOBODY)
        environment = {"PYTHONPATH": paths, "HOME": home, "PATH": str(Path(sys.executable).parent)}

        def run(*args):
            command = [python, "-m", "opprofd", *map(str, args)]
            options = {"user": NOBODY, "group": NOBODY, "extra_groups": [], "env": environment, "cwd": home}
            return subprocess.run(command, capture_output=True, text=True, **options)

        yield run


@pytest.mark.privileged
@pytest.mark.matrix
def test_an_ordinary_user_profiles_their_own_job_and_is_told_about_anothers(start_job, as_nobody):
    own = start_job(CASES, "plain", python=need_python("3.12"), user=NOBODY, group=NOBODY, extra_groups=[])
    result = as_nobody("attach", own.pid, "-d", 2, "--json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert source(report, "python")["samples"] > 0, report["sources"]
    assert any("work" in functions(row) for row in report["stacks"])
    assert report["processes"][0]["labels"]["user"] == "nobody"
    own.finish()

    roots = start_job(CASES, "plain")
    refused = as_nobody("attach", roots.pid)
    assert refused.returncode == 1
    assert "belongs to another user, root" in refused.stderr
    assert "sudo /" in refused.stderr
    assert f"attach {roots.pid}`" in refused.stderr
    assert as_nobody("check", roots.pid).stdout.count("sudo /") >= 1
    roots.finish()


@pytest.mark.privileged
@pytest.mark.matrix
def test_root_without_the_capability_is_told_to_add_it(start_job):
    need_root()
    job = start_job(CASES, "plain", python=need_python("3.12"), user=NOBODY, group=NOBODY)
    capabilities = "-sys_ptrace,-sys_admin,-perfmon"
    launcher = [need_tool("setpriv"), f"--bounding-set={capabilities}", f"--inh-caps={capabilities}"]
    refused = opprofd("attach", job.pid, launcher=launcher, code=1).stderr
    assert "--cap-add SYS_PTRACE" in refused
    assert "sudo" not in refused
    (row,) = (row for row in opprofd_json("ps", launcher=launcher)["processes"] if row["pid"] == job.pid)
    assert (row["attachable"], "CAP_SYS_PTRACE" in row["reason"]) == (False, True)
    job.finish()
