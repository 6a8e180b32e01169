"""The real pprof and speedscope read our exports, and find the report's totals."""

import base64
import json
import os
import re
import subprocess
from pathlib import Path

import jsonschema
import pytest

from opprofd.analysis.exports import export
from opprofd.analysis.loading import load
from opprofd.common.text import printable
from tests.support.browser import Browser
from tests.support.export_profiles import (
    HOSTILE_NAMES,
    TOTAL_MS,
    hostile_windows,
    profile_of,
    training_windows,
)
from tests.support.jobs import wait_until
from tests.support.made_history import of_job
from tests.support.made_windows import sampled
from tests.support.needs import need_gpu_traces, need_tool

pytestmark = pytest.mark.external


def run_pprof(path, *flags):
    # Go builds its pprof at the first use, from sources that it brings along.
    env = {**os.environ, "CGO_ENABLED": "0", "GOTOOLCHAIN": "local", "GOPROXY": "off"}
    command = [need_tool("go"), "tool", "pprof", *flags, path]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return result


def pprof(path, *flags):
    result = run_pprof(path, "-top", "-unit=ns", "-nodefraction=0", *flags)
    rows = re.findall(r"^ *(\d+)(?:ns)? +\S+% +\S+% +(\d+)ns +\S+%  (.*)$", result.stdout, re.MULTILINE)
    total_ns = int(re.search(r"of (\d+)ns total", result.stdout)[1])
    return total_ns, {name: (int(flat), int(cumulative)) for flat, cumulative, name in rows}


@pytest.fixture
def speedscope():
    app = Path(os.environ.get("OPPROFD_SPEEDSCOPE", "/nonexistent")) / "dist" / "release"
    return app if app.is_dir() else pytest.skip("needs speedscope's npm package in $OPPROFD_SPEEDSCOPE")


@pytest.mark.timeout(900)
def test_pprof_agrees_on_each_measure(tmp_path):
    profile, path = profile_of(training_windows()), tmp_path / "out.pb.gz"
    for weight, total_ms in TOTAL_MS.items():
        export(profile, path, weight=weight, overwrite=True)
        assert pprof(path)[0] == total_ms * 10**6
    _, rows = pprof(path, "-sample_index=wall", "-lines", "-tagfocus=process=pid 100")
    assert rows["<module> /w/train.py:2"] == (0, 6 * 10**9)
    assert rows["load /w/data.py:7"] == (1500 * 10**6,) * 2
    _, rows = pprof(path, "-sample_index=traced_operator")
    assert (rows["aten::mm"], rows["forward"]) == ((10**8, 10**8), (0, 10**8))


def test_pprof_has_the_period_and_picks_a_host_a_rank_or_a_job(tmp_path):
    places = ("4711", "n1", 0), ("4711", "n2", 1), ("4712", "n1", 0)
    windows = [
        of_job(sampled(1, pid=pid, rank=rank, attachment=job), job, host=host)
        for pid, (job, host, rank) in enumerate(places, 100)
    ]
    export(profile_of(windows), path := tmp_path / "out.pprof")
    assert "PeriodType: wall nanoseconds\nPeriod: 20000000\n" in run_pprof(path, "-raw").stdout
    for tag, processes in {"job=^4712$": 1, "host=n1": 2, "rank=^0$": 2, "rank=^1$": 1}.items():
        _, rows = pprof(path, f"-tagfocus={tag}")
        assert rows["main"][1] == processes * 2 * 10**9


def test_pprof_shows_hostile_names_whole_and_inert(tmp_path):
    export(profile_of(hostile_windows()), tmp_path / "out.pprof")
    _, rows = pprof(tmp_path / "out.pprof")
    assert rows == {printable(name): (10**6, 10**6) for name in HOSTILE_NAMES}


def test_pprof_finds_the_known_gpu_times_of_a_public_trace(tmp_path):
    profile = load([need_gpu_traces() / "bert_pystack_h100.json.gz"])
    export(profile, tmp_path / "out.pprof", weight="gpu")
    total_ns, rows = pprof(tmp_path / "out.pprof")
    assert (total_ns, rows["aten::addmm"][1]) == pytest.approx((309_438, 197_598), abs=10)
    self_ms = sum(row.traced.self_ms for row in profile.report.operators)
    assert pprof(tmp_path / "out.pprof", "-sample_index=traced_operator")[0] == round(self_ms * 1e6)


@pytest.mark.parametrize(("weight", "measures"), [("wall", 2), ("cpu", 2), ("gpu", 1)])
def test_speedscope_files_meet_its_schema(tmp_path, speedscope, weight, measures):
    export(profile_of(training_windows()), tmp_path / "out.speedscope.json", weight=weight)
    document = json.loads((tmp_path / "out.speedscope.json").read_bytes())
    jsonschema.validate(document, json.loads((speedscope / "file-format-schema.json").read_text()))
    totals = {}
    for profile in document["profiles"]:
        assert sum(profile["weights"]) == profile["endValue"]
        measure = profile["name"].split()[-2].lower()
        totals[measure] = totals.get(measure, 0) + profile["endValue"] / 1e6
    assert len(totals) == measures
    assert totals.items() <= TOTAL_MS.items()


def function_table(browser):
    """The text of speedscope's third view, once it has rows."""
    browser.driver.execute_script("dispatchEvent(new KeyboardEvent('keypress', {key: '3'}))")
    return browser.one("body").text.partition("Symbol Name")[2].strip()


def test_speedscope_s_app_opens_its_format_and_folded_stacks(tmp_path, speedscope):
    training, hostile = profile_of(training_windows()), profile_of(hostile_windows())
    cases = [
        (training, "a.speedscope.json", "wall", ["6.00s (100%)", "4.50s (75%)", "forward"]),
        (training, "b.folded", "gpu", ["80,000 (100%)", "gemm"]),
        (hostile, "c.speedscope.json", "wall", ["500.00µs (10%)", "前向传播", "</script><script>"]),
    ]
    browser = Browser()
    try:
        for profile, name, weight, expected in cases:
            export(profile, tmp_path / name, weight=weight)
            # As its own command line hands it a file.
            data = base64.b64encode((tmp_path / name).read_bytes()).decode()
            (tmp_path / f"{name}.js").write_text(f'speedscope.loadFileFromBase64("{name}", "{data}")')
            browser.open(f"{(speedscope / 'index.html').as_uri()}#localProfilePath={tmp_path / name}.js")
            table = wait_until(lambda: function_table(browser), "speedscope's table")
            assert [text for text in expected if text not in table] == [], table
    finally:
        browser.driver.quit()
