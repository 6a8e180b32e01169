"""`opprofd export`, as a user runs it."""

import json
import os
import resource

from tests.support.cli import opprofd
from tests.support.export_profiles import training_windows
from tests.support.made_windows import record, sampled
from tests.support.running import Running
from tests.support.traces import write_kineto


def total_ms(folded):
    return sum(int(line.rpartition(" ")[2]) for line in folded.splitlines()) / 1000


def test_a_real_job_s_export_agrees_with_its_summary(start_job, tmp_path):
    job = start_job("numpy_loop.py")
    with Running("attach", job.pid, "--jsonl", "-o", tmp_path / "run.opprof") as attach:
        attach.wait_until(lambda: any(report["stacks"] for report in attach.reports()), "stacks")
        job.finish()
        attach.finish()
        wall_ms = sum(stack["wall_ms"] for report in attach.reports() for stack in report["stacks"])
    folded = opprofd("export", tmp_path / "run.opprof", "--format", "folded", "-o", "-").stdout
    assert abs(total_ms(folded) - wall_ms) < 0.001
    assert "numpy_loop.py:" in folded


def test_times_and_ranks_narrow_it(tmp_path):
    windows = [sampled(sequence, pid=100 + rank, rank=rank) for sequence in range(1, 6) for rank in (0, 1)]
    flags = "--since", "2s", "--until", "6s", "--rank", "1", "--format", "folded", "-o", "-"
    folded = opprofd("export", record(tmp_path / "run.opprof", windows), *flags).stdout
    assert total_ms(folded) == 4000
    assert all(line.startswith("train.py rank 1 ") for line in folded.splitlines())


def test_labelled_traces_become_a_timeline_and_launches(tmp_path):
    for name in "ab":
        write_kineto(tmp_path / f"{name}.json")
    files = "trainer0=a.json,trainer1=b.json"
    opprofd("export", files, "-o", "timeline.json", cwd=tmp_path)
    events = json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
    rows = " ".join(event["args"]["name"] for event in events if event["name"] == "process_name")
    assert "trainer0" in rows and "trainer1" in rows
    flags = "--format", "csv", "--view", "launches", "--columns", "label, method", "-o", "-"
    header, *launches = opprofd("export", files, *flags, cwd=tmp_path).stdout.splitlines()
    assert (header, {line.partition(",")[0] for line in launches}) == (
        "label,method",
        {"trainer0", "trainer1"},
    )
    before = (tmp_path / "b.json").read_bytes()
    refused = opprofd("export", files, "-o", "b.json", "--force", cwd=tmp_path, code=2)
    assert "one of the files to export" in refused.stderr
    assert (tmp_path / "b.json").read_bytes() == before


def test_a_write_that_fails_leaves_the_old_file(tmp_path):
    recording, page = record(tmp_path / "run.opprof", training_windows()), tmp_path / "out" / "report.html"
    page.parent.mkdir()
    page.write_text("old")
    assert "--overwrite" in opprofd("export", recording, "-o", page, code=2).stderr

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (36_000, 36_000))  # enough for SQLite's index, not the page

    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}  # under the limit Python would cache half a module
    failed = opprofd("export", recording, "-o", page, "--force", code=1, preexec_fn=limit, env=env)
    assert f"cannot write {page}" in failed.stderr
    assert (page.read_text(), os.listdir(page.parent)) == ("old", ["report.html"])
