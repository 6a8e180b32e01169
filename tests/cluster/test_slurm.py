"""The real profiled.sbatch, with `env` in the place of srun, which on one node only runs its arguments."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.jobs import PATIENCE_S
from tests.support.network import Network

SCRIPT = Path(__file__).parents[2] / "daemon" / "deploy" / "slurm" / "profiled.sbatch"
JOB_ID = os.getpid()
STATE = Path(f"/tmp/opprofd-{JOB_ID}")
REAL = f'exec {sys.executable} -m opprofd "$@"'
ECHO_JOB = ["sh", "-c", "cat; grep SigIgn /proc/self/status; exit 5"]


@pytest.fixture
def sbatch(tmp_path):
    """Returns once every process that the script started has let go of its stderr."""
    tools = tmp_path / "bin"
    tools.mkdir()
    (tools / "srun").symlink_to(shutil.which("env"))

    def run(*job, opprofd=REAL, launcher=(), **variables):
        if opprofd:
            (tools / "opprofd").write_text(f"#!/bin/sh\n{opprofd}\n")
            (tools / "opprofd").chmod(0o755)
        slurm = {"SLURM_JOB_ID": str(JOB_ID), "SLURM_JOB_NODELIST": "localhost"}
        return subprocess.run(
            [*launcher, "bash", SCRIPT, *job],
            cwd=tmp_path,
            env=os.environ | slurm | {"PATH": f"{tools}:{os.defpath}"} | variables,
            input="its input\n",
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
        )

    yield run
    shutil.rmtree(STATE, ignore_errors=True)


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param({"opprofd": None}, id="missing"),
        pytest.param({"opprofd": "kill -SEGV $$"}, id="crashes"),
        pytest.param({"opprofd": "cat; exec sleep 600", "OPPROFD_START_TIMEOUT": "0.2"}, id="hangs"),
        pytest.param({"opprofd": '[ "$1" = credentials ]'}, id="daemon fails"),
        pytest.param({"opprofd": '[ "$1" = credentials ] || exec sleep 600'}, id="daemon hangs"),
        pytest.param({"launcher": ["env", "-C", "/proc"]}, id="folder unwritable"),
    ],
)
def test_the_job_runs_as_it_would_alone_whatever_fails(sbatch, fault):
    alone = subprocess.run(ECHO_JOB, input="its input\n", capture_output=True, text=True)
    result = sbatch(*ECHO_JOB, **fault)
    assert result.returncode == 5 and result.stdout.endswith(alone.stdout), result.stderr


def test_the_job_runs_though_the_log_cannot_be_written(sbatch):
    full = ["sh", "-c", 'exec "$@" >/dev/full 2>&1', "sh"]
    assert sbatch("sh", "-c", "exit 5", opprofd="true", launcher=full).returncode == 5


@pytest.mark.privileged
def test_the_job_is_profiled_also_after_a_requeue(sbatch, tmp_path):
    job = f"""
import os, pathlib, time
audit = pathlib.Path("{STATE}/audit.log")
while not (audit.exists() and str(os.getpid()) in audit.read_text()):
    time.sleep(0.1)
raise SystemExit(5)
"""
    with Network() as network:
        for folder in (f"opprofd-{JOB_ID}", f"opprofd-{JOB_ID}.2"):
            result = sbatch(sys.executable, "-c", job, launcher=network.inside(network.watcher))
            assert result.returncode == 5 and f"--tls-ca {tmp_path / folder}/ca.crt" in result.stdout


@pytest.mark.privileged
def test_the_job_runs_though_the_port_is_taken(sbatch, tmp_path):
    holder = f"""
import os, socket, sys
held = socket.create_server(("", {20000 + JOB_ID % 10000}))
held.set_inheritable(True)
os.execvp(sys.argv[1], sys.argv[1:])
"""
    with Network() as network:
        result = sbatch(
            *("sh", "-c", "until [ -e serve.ended ]; do sleep 0.1; done; exit 5"),
            opprofd=f'({REAL}) && exit; touch "$1.ended"; exit 1',
            launcher=[*network.inside(network.watcher), sys.executable, "-c", holder],
        )
    assert result.returncode == 5 and "cannot listen" in result.stderr
