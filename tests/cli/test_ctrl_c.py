"""Ctrl-C while a command starts. The moment is a count of imports, so that it is the same on every machine."""

import random
import re
import signal
import subprocess
import sys

import pytest

from opprofd.cli.app import _COMMANDS
from tests.support.jobs import PATIENCE_S

START = """
import os, sys
from opprofd.__main__ import main

class Finalized:
    def __del__(self):
        os.killpg(0, 2)
        for _ in range(100): pass

def count(event, _, left=[int(sys.argv.pop(1))], in_finalizer=int(sys.argv.pop(1))):
    if event == "import":
        left[0] -= 1
        if left[0] == 0:
            os.write(2, b"^C")
            Finalized() if in_finalizer else os.killpg(0, 2)

sys.addaudithook(count)
main()
"""
FIXTURE = "tests/fixtures/format1.opprof"
NOWHERE = ["--address", "unix:{tmp}/none"]
ARGUMENTS = {
    "attach": ["1", *NOWHERE],
    "check": NOWHERE,
    "credentials": ["{tmp}/keys"],
    "demo": [],
    "detach": ["--all", *NOWHERE],
    "diagnose": [FIXTURE],
    "diff": [FIXTURE, FIXTURE],
    "dump": NOWHERE,
    "export": [FIXTURE, "-o", "{tmp}/out.html"],
    "jobs": NOWHERE,
    "ps": NOWHERE,
    "report": [FIXTURE],
    "run": ["--", "sleep", "600"],
    "serve": ["--state-dir", "{tmp}"],
    "top": NOWHERE,
    "trace": NOWHERE,
}


@pytest.mark.parametrize("command", [*_COMMANDS, "serve"])
def test_ctrl_c_during_the_start_ends_it_in_silence(command, tmp_path, request):
    arguments = [argument.format(tmp=tmp_path) for argument in ARGUMENTS[command]]
    chance = random.Random(command)
    for in_finalizer, moment in enumerate([chance.randint(1, 120), chance.randint(120, 200)]):
        result = subprocess.run(
            [sys.executable, "-c", START, str(moment), str(in_finalizer), command, *arguments],
            cwd=request.config.rootpath,
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
            start_new_session=True,
        )
        assert re.fullmatch(r"\^C\s*(Aborted.\s*)?", result.stderr), moment
        assert result.returncode in (130, -signal.SIGINT), moment
