import json
import os
import signal
import sys

import pytest

from tests.support.cli import opprofd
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


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_signals_reach_the_job_once(number):
    script = f"""
import signal, sys, time
caught = []
signal.signal({number.value}, lambda *_: caught.append(1))
print("ready", flush=True)
while not caught: time.sleep(0.01)
time.sleep(0.3)
sys.exit(40 + len(caught))
"""
    with Running("run", "--", sys.executable, "-c", script) as run:
        run.wait_until(lambda: "ready" in run.stdout, "the job")
        run.finish(code=41, signal_number=number)


def test_a_job_killed_by_a_signal_gives_the_shells_code():
    opprofd("run", "--", sys.executable, "-c", "import os; os.kill(os.getpid(), 9)", code=137)


def test_the_job_inherits_no_blocked_signal_and_none_of_our_settings():
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GRPC")}
    result = opprofd("run", "--", "sh", "-c", "env; exec grep SigBlk /proc/self/status", env=environment)
    assert "GRPC" not in result.stdout
    assert "SigBlk:\t0000000000000000" in result.stdout


def test_a_missing_program_is_named():
    assert "cannot run no-such-program" in opprofd("run", "--", "no-such-program", code=1).stderr
