import json
import subprocess
import sys

import pytest

from opprofd.client import OpprofdError, profile
from tests.support.cli import opprofd_json
from tests.support.exported_page import data_of
from tests.support.jobs import JOBS
from tests.support.needs import need_module


@pytest.mark.parametrize(
    ("framework", "operator"),
    [("torch", "aten::addmm"), pytest.param("paddle", "sum", marks=pytest.mark.matrix)],
)
def test_a_block_is_traced_and_written_in_every_format_also_when_it_raises(framework, operator, tmp_path):
    need_module(framework)
    result = subprocess.run(
        [sys.executable, JOBS / "profiled_block.py", framework, tmp_path], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    # The clone's path is in the frameworks' own warnings, and may hold our name.
    assert "opprofd" not in result.stderr.replace(str(JOBS.parents[1]), "").replace(sys.prefix, "")
    report = json.loads((tmp_path / "report").read_text())
    (call,) = [row for row in report["calls"] if row["operator"] == operator and row["phase"] != "backward"]
    assert (call["calls"], call["user_frame"]["function"]) == (3, "step")
    assert report["steps"]["count"] == 3
    assert opprofd_json("report", tmp_path / "run.opprof") == report
    assert operator in data_of((tmp_path / "run.html").read_text())
    for name in ("run.json", "run.speedscope.json", "run.folded", "run.csv", "raised"):
        assert operator in (tmp_path / name).read_text(), name


@pytest.mark.parametrize(
    ("name", "words"), [("taken.html", "already exists"), ("run.what", "cannot tell the format")]
)
def test_a_bad_output_is_refused_before_the_block_runs(tmp_path, name, words):
    (tmp_path / "taken.html").write_text("mine")
    with pytest.raises(OpprofdError, match=words):
        profile(tmp_path / name)
    assert (tmp_path / "taken.html").read_text() == "mine"
