"""The following of Python lines, which each version of the interpreter does in its own way."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from opprofd import agent
from tests.support.jobs import JOBS, PATIENCE_S
from tests.support.needs import need_python
from tests.support.tracing import line_of

SCRIPT = "followed_lines.py"
OTHERS = [pytest.param(f"3.{minor}", marks=pytest.mark.matrix) for minor in (8, 9, 10, 12, 13, 14)]


@pytest.mark.parametrize("version", [None, *OTHERS])
def test_lines_are_followed_and_nothing_is_disturbed(version):
    command = [need_python(version) if version else sys.executable, "-B", JOBS / SCRIPT]
    environment = {"PYTHONPATH": str(Path(agent.__file__).parents[2])}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PATIENCE_S)
    assert (result.returncode, result.stderr) == (0, "")
    found = json.loads(result.stdout)
    lines = found.pop("lines")
    assert (
        lines.index(line_of(SCRIPT, "in a generator")) == lines.index(line_of(SCRIPT, "already running")) + 1
    )
    assert found == {
        "batch_is_released": True,
        "locals_are_left_alone": True,
        "resizes_in_place": [True, 8, True],
        "put_back": [True, True],
        "a_debugger_sees_an_old_generators_lines": True,
        "stacks_survive_raising_handlers": 0,
        "lost_signals": 0,
        "visited": True,
        "interrupted": ["asked", "the training thread ended"],
        "still_tracing": False,
    }
