"""What CI makes of skips and known failures."""

import os
import subprocess
import sys
from pathlib import Path

CASES = """
import pytest

def test_missing_tool():
    pytest.skip("needs a tool")

@pytest.mark.gpu
def test_missing_gpu():
    pytest.skip("needs a GPU")

def test_known_failure(request):
    request.applymarker(pytest.mark.xfail(reason="its cause", strict=True))
    assert False

@pytest.mark.xfail(strict=True)
def test_mended_failure():
    pass
"""


def test_in_ci_a_skip_fails_and_a_known_failure_is_listed(tmp_path):
    (tmp_path / "test_cases.py").write_text(CASES)
    output = subprocess.run(
        [sys.executable, "-m", "pytest", "-ra", "-p", "tests.conftest"],
        cwd=tmp_path,
        env={**os.environ, "CI": "true", "PYTHONPATH": str(Path(__file__).parent.parent)},
        capture_output=True,
        text=True,
    ).stdout
    assert "FAILED test_cases.py::test_missing_tool" in output
    assert "FAILED test_cases.py::test_mended_failure" in output
    assert "XFAIL test_cases.py::test_known_failure - its cause" in output
    assert "2 failed, 1 skipped, 1 xfailed" in output
