"""The start-up hook of a job that opprofd starts."""

import os
import subprocess
import sys

import pytest

from opprofd.client.launch import job_environment
from tests.support.agent import agent_threads, visit
from tests.support.needs import need_python, need_tool

SHOW = "import sys; print(sys.path, sys.modules.get('sitecustomize'), '_opprofd_agent' in sys.modules)"
PYTHONS = [None, *(pytest.param(version, marks=pytest.mark.matrix) for version in ("3.8", "3.14"))]


def run(python, environment, program=SHOW):
    result = subprocess.run(
        [*python, "-X", "dev", "-c", program], env=environment, capture_output=True, text=True
    )
    return result.returncode, result.stdout, result.stderr


@pytest.mark.parametrize("version", PYTHONS)
@pytest.mark.parametrize("own", [None, "print('mine')", "import missing"])
def test_the_job_starts_as_it_would_without_us(tmp_path, monkeypatch, version, own):
    python = [need_python(version) if version else sys.executable]
    monkeypatch.delenv("PYTHONPATH", raising=False)
    if own:
        (tmp_path / "sitecustomize.py").write_text(own)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    code, stdout, stderr = plain = run(python, os.environ)
    assert run(python, job_environment(os.getpid(), trace=False)) == plain
    assert run(python, job_environment(os.getpid(), trace=True)) == (
        code,
        stdout.replace("False", "True"),
        stderr,
    )


@pytest.mark.parametrize("fault", ["no folder", "no variables", "no agent", "broken agent"])
def test_a_hook_that_fails_is_silent_and_still_runs_the_jobs_own(tmp_path, fault):
    (tmp_path / "sitecustomize.py").write_text("print('mine')")
    (tmp_path / "broken.py").write_text("def (")
    plain = os.environ | {"PYTHONPATH": str(tmp_path)}
    python, hooked = [sys.executable], job_environment(os.getpid(), True, plain)
    if fault == "no folder":
        python = ["sh", "-c", f'cd "$(mktemp -d -p {tmp_path})" && rmdir "$PWD" && exec "$@"', "sh", *python]
    elif fault == "no variables":
        hooked = {name: value for name, value in hooked.items() if not name.startswith("OPPROFD_JOB")}
    else:
        hooked["OPPROFD_JOB_AGENT"] = str(tmp_path / ("broken.py" if fault == "broken agent" else "none.py"))
    assert run(python, hooked, "raise SystemExit(6)") == (6, "mine\n", "")


@pytest.mark.external
@pytest.mark.parametrize("daemon_lives", [True, False])
def test_every_descendant_names_the_daemon_as_its_ptracer(daemon_lives):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as daemon:
        environment = job_environment(daemon.pid, trace=False)
        if not daemon_lives:
            daemon.communicate()
        program = (
            "import os, sys; os.wait() if os.fork() else os.execv(sys.executable, [sys.executable, '-c', ''])"
        )
        strace = [need_tool("strace"), "-f", "-e", "trace=prctl", sys.executable]
        _, _, calls = run(strace, environment, program)
    # At the start, after the fork, and after the exec.
    assert calls.count(f"prctl(PR_SET_PTRACER, {daemon.pid}") == 3 * daemon_lives


def test_a_process_can_load_its_own_agent(start_job, tmp_path):
    script = tmp_path / "own.py"
    script.write_text(
        "import sys, harness\n"
        "from opprofd.client.launch import load_agent\n"
        "assert load_agent() is load_agent() and 'opprofd.agent' not in sys.modules\n"
        "harness.ready()\n"
        "harness.wait_for('stop')\n"
    )
    job = start_job(script)
    assert visit(job.pid) == "import" and len(agent_threads(job.pid)) == 1
    job.finish()
