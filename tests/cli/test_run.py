import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.support.cli import OPPROFD, opprofd
from tests.support.running import Running

WORK = "import time\ndef work():\n    end = time.time() + 1.5\n    while time.time() < end: pass\nwork()\n"


def test_output_and_exit_code_pass_through_and_json_has_stdout_to_itself(tmp_path):
    (tmp_path / "job.py").write_text(WORK + "print('out'); raise SystemExit(7)")
    result = opprofd("run", "--json", "--", sys.executable, tmp_path / "job.py", "--json", code=7)
    report = json.loads(result.stdout)
    assert result.stderr.startswith("out\n")
    assert report["lines"][0]["frame"]["function"] == "work"


def test_the_duration_ends_the_profiling_and_not_the_job():
    result = opprofd("run", "-d", "0.3", "--", sys.executable, "-c", WORK + "work(); print('whole')")
    assert result.stdout.startswith("whole\n") and "opprofd" in result.stdout


def counts_signals(number, first=""):
    """A job that exits with 40 and the number of deliveries, which a Python handler would merge."""
    script = f"""
import os, signal, sys
{first}
signal.pthread_sigmask(signal.SIG_BLOCK, [{number.value}])
print("ready", flush=True)
signal.sigwait([{number.value}])
sys.exit(41 + bool(signal.sigtimedwait([{number.value}], 0.6)))
"""
    return Running("run", "--", sys.executable, "-c", script)


def witness_of(run):
    def found():
        with contextlib.suppress(psutil.NoSuchProcess):
            children = psutil.Process(run.pid).children()
            return next((child for child in children if child.cmdline() == ["cat"]), None)

    return "ready" in run.stdout and found()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGALRM])
def test_signals_reach_the_job_once(number):
    with counts_signals(number) as run:
        run.wait_until(lambda: "ready" in run.stdout, "the job")
        run.finish(code=41, signal_number=number)


@pytest.mark.parametrize(
    ("number", "first"), [(signal.SIGTERM, ""), (signal.SIGUSR1, ""), (signal.SIGINT, "os.setpgid(0, 0)")]
)
def test_a_signal_to_us_and_then_the_group_reaches_the_job_once(number, first):
    with counts_signals(number, first) as run:
        run.wait_until(lambda: witness_of(run), "the job")
        os.kill(run.pid, number)  # as `timeout` does
        time.sleep(0.02)  # or two deliveries might merge
        os.killpg(run.pid, number)
        run.finish(code=41)


def test_a_signal_is_not_lost_after_the_witness_alone_was_killed():
    with counts_signals(signal.SIGTERM) as run:
        killed = run.wait_until(lambda: witness_of(run), "the job")
        killed.terminate()
        run.wait_until(lambda: witness_of(run) not in (None, killed), "another witness")
        run.finish(code=41, signal_number=signal.SIGTERM)


def test_a_job_killed_by_a_signal_gives_the_shells_code():
    opprofd("run", "--", sys.executable, "-c", "import os; os.kill(os.getpid(), 9)", code=137)


def test_the_job_inherits_no_blocked_signal_and_none_of_our_settings():
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GRPC")}
    result = opprofd("run", "--", "sh", "-c", "env; exec grep SigBlk /proc/self/status", env=environment)
    assert "GRPC" not in result.stdout
    assert "SigBlk:\t0000000000000000" in result.stdout


def test_a_missing_program_is_named():
    assert "cannot run no-such-program" in opprofd("run", "--", "no-such-program", code=1).stderr


def test_a_wrong_flag_is_refused_before_the_job_starts(tmp_path):
    assert "--rate" in opprofd("run", "--rate", "0", "--", "touch", tmp_path / "ran", code=2).stderr
    assert not (tmp_path / "ran").exists()


EXITS_6 = [sys.executable, "-c", "import time; time.sleep(0.5); raise SystemExit(6)"]


def in_shell(script):
    """A launcher. Output is buffered, as it is for users, so that a write can fail as late as the exit."""
    return ["bash", "-c", f"unset PYTHONUNBUFFERED; set -o pipefail; {script}", "bash"]


def with_fault(tmp_path, fault, when):
    """An environment in which the processes that have `when` among their arguments run `fault` first."""
    (tmp_path / "sitecustomize.py").write_text(f"import os, sys, time\nif {when!r} in sys.orig_argv: {fault}")
    return os.environ | {"PYTHONPATH": str(tmp_path)}


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ('"$@" 2>&1 | true', []),
        ('"$@" >/dev/full', []),
        ('"$@" >&-', []),
        ('"$@" >/dev/full 2>&1', ["--json"]),
        ('"$@" <&- >&- 2>&-', ["--json"]),
        ('XDG_STATE_HOME=/dev/null "$@"', []),
        ('ulimit -f 1; "$@"', []),
        ('ulimit -n 8; "$@"', []),
        ('trap "" CHLD; exec "$@"', []),
    ],
)
def test_the_exit_code_survives_our_output_and_our_limits(script, flags):
    opprofd("run", *flags, "--", *EXITS_6, launcher=in_shell(script), code=6)


@pytest.mark.parametrize(
    ("when", "fault", "message"),
    [
        ("serve", "os._exit(1)", "the daemon did not start"),
        ("run", "sys.modules['grpc'] = None", "the job runs without it"),
        ("run", "sys.modules['opprofd.cli.views.summary'] = None", "the profiler failed"),
    ],
)
def test_the_exit_code_survives_a_fault_in_us(tmp_path, when, fault, message):
    assert message in opprofd("run", "--", *EXITS_6, env=with_fault(tmp_path, fault, when), code=6).stderr


def test_the_job_starts_though_the_daemon_hangs_at_its_start(tmp_path):
    fault = "os._exit(len(sys.stdin.read()))\nimport opprofd.cli.job as job; job.TIMEOUT_S = 1"
    result = opprofd("run", "--", *EXITS_6, env=with_fault(tmp_path, fault, "serve"), code=6)
    assert "not ready after 1 s" in result.stderr


@pytest.mark.parametrize("victim", ["profiler", "daemon"])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_the_exit_code_survives_the_death_or_a_hang_of_our_processes(tmp_path, victim, number):
    # The timeout is cut once the job has started, as a slow start is not what is tried here.
    fault = (
        "import opprofd.cli.job as job; "
        "sys.addaudithook(lambda event, _: event == 'subprocess.Popen' and setattr(job, 'TIMEOUT_S', 0.5))"
    )
    script = f"echo ready; until [ -e {tmp_path}/end ]; do sleep 0.05; done; exit 6"
    with Running("run", "--", "sh", "-c", script, env=with_fault(tmp_path, fault, "run")) as run:
        run.wait_until(lambda: "ready" in run.stdout, "the job")
        run.wait_until(lambda: witness_of(run), "the witness")  # before its exec it looks like the profiler
        (profiler,) = (child for child in psutil.Process(run.pid).children() if "run" in child.cmdline())
        daemon = next(child for child in profiler.children() if "serve" in child.cmdline())
        {"profiler": profiler, "daemon": daemon}[victim].send_signal(number)
        (tmp_path / "end").touch()
        try:
            run.finish(code=6)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                daemon.resume()


@pytest.mark.parametrize(
    ("script", "job"),
    [
        ('exec "$@" <&- 2>&- 7</dev/null', "ls /proc/self/fd"),
        ('trap "" INT HUP CHLD USR1; exec "$@"', "grep -E Sig(Blk|Ign) /proc/self/status"),
        ('unset LANG LC_ALL LC_CTYPE; exec "$@"', "printenv LC_CTYPE HOME"),
    ],
)
def test_the_job_inherits_what_it_would_without_us(script, job):
    bare, wrapped = (
        subprocess.run([*in_shell(script), *wrapper, *job.split()], capture_output=True, text=True)
        for wrapper in ([], [*OPPROFD, "run", "--"])
    )
    assert bare.stdout and wrapped.stdout.startswith(bare.stdout) and wrapped.returncode == bare.returncode
    assert not wrapped.stdout.removeprefix(bare.stdout)[:1].isdigit()  # no further descriptor
