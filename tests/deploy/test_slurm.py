"""profiled.sbatch while opprofd fails, with a command in the place of srun; then all of it under a real Slurm."""

import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.deploy.files import DEPLOY
from tests.support.cli import OPPROFD, opprofd, opprofd_json
from tests.support.jobs import JOBS, PATIENCE_S, wait_until
from tests.support.namespaces import AS_NOBODY
from tests.support.slurm import Slurm

SCRIPT = DEPLOY / "slurm" / "profiled.sbatch"
SRUN = '#!/bin/sh\nwhile case $1 in -*) ;; *) false; esac; do shift; done\nexec "$@"\n'
CREDENTIALS_ONLY = '[ "$1" = credentials ] && exec mkdir "$2"; '
ECHO_JOB = ["sh", "-c", "cat; grep SigIgn /proc/self/status; ls /proc/$$/fd; exit 5"]
THE_JOBS_OWN = re.compile(
    r"ready|got USR1|rank . ends|srun: error: node.: tasks? .*: Exited with exit code 5"
)
NODES = ("node1", "node2")


@pytest.fixture
def sbatch(tmp_path):
    """Returns once every process that the script started has let go of its stderr."""
    tools = tmp_path / "bin"
    tools.mkdir()
    (tools / "srun").write_text(SRUN)
    (tools / "srun").chmod(0o755)

    def run(*job, opprofd="false", launcher=(), **variables):
        if opprofd:
            (tools / "opprofd").write_text(f"#!/bin/sh\n{opprofd}\n")
            (tools / "opprofd").chmod(0o755)
        slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "localhost", "SLURM_JOB_NUM_NODES": "1"}
        return subprocess.run(
            [*launcher, "bash", SCRIPT, *job],
            cwd=tmp_path,
            env=os.environ | slurm | {"PATH": f"{tools}:{os.defpath}"} | variables,
            input="its input\n",
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
        )

    return run


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param({"opprofd": None}, id="missing"),
        pytest.param({"opprofd": "kill -SEGV $$"}, id="crashes"),
        pytest.param({"opprofd": "cat; exec sleep 600", "OPPROFD_START_TIMEOUT": "0.2"}, id="hangs"),
        pytest.param({"opprofd": CREDENTIALS_ONLY + "exit 1"}, id="daemon fails"),
        pytest.param({"opprofd": CREDENTIALS_ONLY + "exec sleep 600"}, id="daemon hangs"),
        pytest.param({"opprofd": CREDENTIALS_ONLY + "echo listening; exec sleep 600"}, id="top hangs"),
        pytest.param({"launcher": ["env", "-C", "/proc"]}, id="folder unwritable"),
    ],
)
def test_the_job_runs_as_it_would_alone_whatever_fails(sbatch, fault):
    alone = subprocess.run(ECHO_JOB, input="its input\n", capture_output=True, text=True)
    result = sbatch(*ECHO_JOB, **fault)
    assert result.returncode == 5 and result.stdout.endswith(alone.stdout), result.stderr
    assert "runs without it" in result.stderr or "nothing was recorded" in result.stderr


def test_the_job_runs_though_the_log_cannot_be_written(sbatch):
    full = ["sh", "-c", 'exec "$@" >/dev/full 2>&1', "sh"]
    assert sbatch("sh", "-c", "exit 5", opprofd=CREDENTIALS_ONLY, launcher=full).returncode == 5


@pytest.mark.parametrize("signal", ["USR1", "TERM", "INT"])
def test_a_signal_to_the_script_reaches_the_job(sbatch, signal):
    # The mask is that of the six signals that the script passes on.
    ask = f"until grep -q 'SigCgt.*4a07$' /proc/$PPID/status; do :; done; kill -{signal} $PPID"
    job = f"trap 'sleep 0.2; exit 5' {signal}; {ask}; while sleep 0.05; do :; done"
    assert sbatch("sh", "-c", job, opprofd=CREDENTIALS_ONLY).returncode == 5


def test_a_requeued_job_keeps_its_earlier_recording(sbatch, tmp_path):
    (tmp_path / "opprofd-7.opprof").write_text("earlier")
    assert f"{tmp_path}/opprofd-7.2/ca.crt" in sbatch("true", opprofd=CREDENTIALS_ONLY).stdout
    assert (tmp_path / "opprofd-7.opprof").read_text() == "earlier"


def real(test):
    return pytest.mark.privileged(pytest.mark.external(test))


@pytest.fixture(scope="module")
def slurm():
    with Slurm(NODES) as cluster:
        for host in cluster.hosts:
            host.share_python()
        yield cluster


@pytest.fixture
def work(slurm):
    """An ordinary user's working folder. Its name would trip careless quoting."""
    folder = Path(tempfile.mkdtemp(prefix="my work ", dir=slurm.folder))
    (folder / "logs").mkdir()
    shutil.copy(JOBS / "slurm_task.py", folder / "train.py")
    shutil.copy(JOBS / "harness.py", folder)
    for path in (folder, folder / "logs"):
        shutil.chown(path, 65534)
    yield folder
    (folder / "stop").touch()


def submit(slurm, work, *arguments):
    user = [*AS_NOBODY, "env", f"JOB_FOLDER={work}", f"HOME={work}"]
    return slurm.submit(work, *arguments, user=user)


def text_of(path):
    return path.read_text() if path.exists() else ""


def await_sampled(slurm, log, count):
    """By the command that the job's output gives."""
    reach = shlex.split(
        wait_until(lambda: re.search("to watch: opprofd top (.*)", text_of(log)), "a hint")[1]
    )

    def sampled():
        shown = opprofd("top", "--json", "-d", 3, *reach, launcher=slurm.launcher, code=None).stdout
        return shown and len(json.loads(shown)["processes"]) == count

    wait_until(sampled, f"{count} processes")


@real
def test_two_tasks_on_each_of_two_nodes_leave_one_recording_beside_the_output(slurm, work):
    job = submit(slurm, work, "--ntasks-per-node=2", "-o", "logs/out", SCRIPT, "python", "train.py", 5)
    await_sampled(slurm, work / "logs/out", 4)
    slurm.run("scancel", "--signal=USR1", job)
    (work / "stop-0").touch()
    wait_until(lambda: "rank 0 ends" in text_of(work / "logs/out"), "the first task's end")
    await_sampled(slurm, work / "logs/out", 3)
    (work / "stop").touch()
    assert slurm.await_end(job) == "5:0"

    output = text_of(work / "logs/out")
    recording = work / "logs" / f"opprofd-{job}.opprof"
    assert [line for line in output.splitlines()[1:] if not THE_JOBS_OWN.match(line)] == [
        f"opprofd: to read the profile: opprofd report '{recording}'"
    ]
    assert output.count("got USR1") == 4
    assert {*(work / "logs").iterdir(), *work.glob("opprofd*")} == {work / "logs/out", recording}
    report = opprofd_json("report", recording)
    assert {(row["host"], row["rank"]) for row in report["processes"]} == {
        (NODES[rank // 2], rank) for rank in range(4)
    }
    assert [(row["id"], row["user"]) for row in report["jobs"]] == [(job, "nobody")]
    assert report["lines"][0]["frame"]["file"].endswith("train.py")


@real
def test_a_cancelled_task_of_an_array_leaves_its_recording(slurm, work):
    job = submit(slurm, work, "--nodes=1", "--array=3", SCRIPT, "python", "train.py")
    await_sampled(slurm, work / f"slurm-{job}_3.out", 1)
    slurm.run("scancel", job)
    slurm.await_end(job)
    (recording,) = work.glob("opprofd*")
    assert recording.name == f"opprofd-{job}_3.opprof"
    assert [row["id"] for row in opprofd_json("report", recording)["jobs"]] == [f"{job}_3"]


@real
def test_a_daemon_that_cannot_start_is_reported_and_the_job_runs(slurm, work):
    hold = "import os, socket, sys; s = socket.create_server(('', 20000 + int(os.environ['SLURM_JOB_ID'])))"
    hold += "; s.set_inheritable(True); os.execvp('bash', ['bash', *sys.argv[1:]])"
    shutil.copy(SCRIPT, work)
    script = shlex.join(["python", "-c", hold, SCRIPT.name, "python", "train.py", "5"])
    job = submit(slurm, work, "-o", "out", "--wrap", script)
    wait_until(lambda: "has started on 0 of 1 nodes" in text_of(work / "out"), "the failure")
    (work / "stop").touch()
    assert slurm.await_end(job) == "5:0" and "cannot listen" in text_of(work / "out")


@real
def test_roots_daemons_know_jobs_by_the_ids_that_squeue_shows(slurm, work, tmp_path):
    keys, rules = tmp_path / "keys", tmp_path / "rules.json"
    opprofd("credentials", keys, "--host", "node[1-2]")
    rules.write_text('{"rules": [{"name": "all", "user": "nobody", "settings": {"rate": 5}}]}')
    train = "python train.py"
    forged = submit(slurm, work, "-N2", "--wrap", f"srun env SLURM_JOB_ID=999 {train}")
    array = submit(slurm, work, "--array=3-4", "--wrap", f"srun {train}")
    inherited = [f"--export=ALL,SLURM_ARRAY_JOB_ID={array},SLURM_ARRAY_TASK_ID=9"]
    child = submit(slurm, work, *inherited, "--wrap", f"srun {train}")
    parts = submit(slurm, work, "-n1", ":", "-n1", "--wrap", f"srun --het-group=0,1 {train}")
    wait_until(lambda: sum(text_of(log).count("ready") for log in work.glob("*.out")) == 7, "every task")

    flags = ["--listen=0.0.0.0:7878", f"--rules={rules}", f"--token-file={keys}/control.digests"]
    flags += [f"--tls-cert={keys}/server.crt", f"--tls-key={keys}/server.key"]
    for host in slurm.hosts:
        serve = [*OPPROFD, "serve", f"--state-dir={tmp_path / host.name}", *flags]
        host.run("env", f"SLURM_CONF={slurm.folder}/slurm.conf", "setsid", "--fork", *serve)

    def ask(command, *arguments, **options):
        reach = [f"--tls-ca={keys}/ca.crt", f"--token-file={keys}/control.token", "--json"]
        return json.loads(
            opprofd(command, *reach, *arguments, launcher=slurm.launcher, **options).stdout or "{}"
        )

    def listed():
        rows = ask("jobs", "--address=node[1-2]", code=None).get("jobs", [])
        return {row["id"]: len(row["nodes"]) for row in rows if row["user"] == "nobody"}

    expected = {forged: 2, f"{array}_3": 1, f"{array}_4": 1, child: 1, parts: 2}
    wait_until(lambda: listed() == expected, "the five jobs", 40)
    for job in (forged, f"{array}_3", parts):  # with no address, Slurm is asked for the nodes
        assert [row["id"] for row in ask("jobs", "--job", job)["jobs"]] == [job]

    def recorded():
        return [(row["id"], row["nodes"]) for row in ask("report", "--job", parts, code=None).get("jobs", [])]

    wait_until(lambda: recorded() == [(parts, [*NODES])], "both parts in the history", 40)
