"""Real CPU traces give the figures that the frameworks' own profilers print."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from opprofd.analysis.traces import read_trace
from tests.support.needs import need_module
from tests.support.traces import report_of, traced_operators

DATA = Path(__file__).parents[2] / "fixtures" / "traces"
JOBS = Path(__file__).parents[2] / "jobs"


def run_profiled(script, folder):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    result = subprocess.run([sys.executable, JOBS / script, folder], capture_output=True, env=environment)
    assert result.returncode == 0, result.stderr.decode()
    return report_of(read_trace(folder / "trace.json"))


@pytest.fixture(scope="module")
def torch_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torch")
    return run_profiled("profiled_torch.py", folder), json.loads((folder / "own.json").read_text())


def test_calls_and_times_equal_key_averages(torch_run):
    report, own = torch_run
    rows = traced_operators(report)
    others = {row.name: row for row in report.ranges + report.collectives}
    not_operators = re.compile(r"ProfilerStep|\[memory\]|<built-in |nn\.Module: |.*\(\d+\): ")
    assert {name for name in own["averages"] if not not_operators.match(name)} == {*rows, *others}
    assert len(rows) > 80
    for name, row in (rows | others).items():
        count, total_us, self_us = own["averages"][name]
        assert (row.calls, row.total_ms * 1000) == (count, pytest.approx(total_us, abs=0.002 * count)), name
        if name in rows:
            assert row.self_ms * 1000 == pytest.approx(self_us, abs=0.02 * count), name
            durations = [call["total_us"] for call in own["calls"] if call["name"] == name]
            extremes = [row.min_ms * 1000, row.max_ms * 1000]
            assert extremes == pytest.approx([min(durations), max(durations)], abs=0.002), name


def test_shapes_equal_the_profilers(torch_run):
    report, own = torch_run
    names = {"aten::mm", "aten::addmm", "aten::convolution_backward", "aten::layer_norm", "aten::sum"}
    ours = Counter()
    for call in report.calls:
        ours[call.operator, str(call.shapes)] += call.calls
    theirs = Counter((call["name"], str(call["shapes"])) for call in own["calls"] if call["name"] in names)
    assert {key: count for key, count in ours.items() if key[0] in names} == theirs


def test_backward_calls_are_charged_to_the_forward_code(torch_run):
    report, _ = torch_run
    sites = {(c.operator, c.phase, str(c.shapes)): c for c in report.calls}
    for key in (
        ("aten::mm", "forward", "[[3, 160], [160, 7]]"),
        ("aten::mm", "backward", "[[3, 7], [7, 160]]"),
    ):
        assert (sites[key].user_frame.function, sites[key].module, sites[key].calls) == (
            "project",
            "Net_0",
            3,
        )
    (convolution,) = (call for call in report.calls if call.operator == "aten::convolution_backward")
    assert (convolution.module, convolution.user_frame.function) == ("Conv1d_0", "forward")
    assert {c.phase for c in report.calls if c.operator == "aten::addcdiv_"} == {"optimizer"}
    assert {c.phase for c in report.calls if c.operator == "aten::stack"} == {"data"}


def test_steps_ranges_collectives_and_allocations(torch_run):
    report, own = torch_run
    assert (report.steps.count, report.processes[0].rank) == (3, 0)
    assert report.tracing.losses in ({}, {"events mended": 3})  # as long as PyTorch leaves quotes unescaped
    assert [row.calls for row in report.ranges if row.name == 'the "model"'] == [3]
    assert [c.size_bytes for c in report.collectives if "all_reduce" in c.name] == [
        3 * own["parameter_bytes"]
    ]
    assert any(row.operator == "aten::mm" and row.allocated_bytes for row in report.allocations)


def assert_equals_paddles_summary(report, summary):
    """Names are compared without case or underscores, since Paddle's for gradients are those of classes."""

    def plain(name):
        name = re.sub(r"^(pd_op\.|Global_)| dygraph$|(?<=Grad)Node(Final)?$", "", name)
        return name.replace("_", "").lower()

    table = summary.partition("Operator Summary")[2].split("Summary")[0]
    theirs = sorted(
        (plain(name), int(calls), float(total), float(longest), float(shortest))
        for name, calls, total, longest, shortest in re.findall(
            r"^(\w[\w. ]*?) +(\d+) +([\d.]+) / [\d.]+ / ([\d.]+) / ([\d.]+) /", table, re.MULTILINE
        )
    )
    ours = sorted(
        (plain(n), r.calls, r.total_ms, r.max_ms, r.min_ms) for n, r in traced_operators(report).items()
    )
    assert [row[:2] for row in ours] == [row[:2] for row in theirs]
    assert len(ours) > 20
    for one, other in zip(ours, theirs, strict=True):
        assert one[2:] == pytest.approx(other[2:], abs=0.0051), one


@pytest.mark.parametrize("mode", ["dynamic", "static"])
def test_recorded_paddle_traces_equal_their_summaries(mode):
    report = report_of(read_trace(DATA / f"paddle_{mode}.json.gz"))
    assert_equals_paddles_summary(report, (DATA / f"paddle_{mode}.summary.txt").read_text())
    phases = {call.operator: call.phase for call in report.calls}
    assert [phases[name] for name in ("matmul", "matmul_grad", "adam_")] == [
        "forward",
        "backward",
        "optimizer",
    ]
    assert (report.steps.count, [row.name for row in report.ranges], report.tracing.losses) == (
        1,
        ["my_range"],
        {},
    )
    assert [row.allocated_bytes for row in report.allocations if row.operator == "matmul_grad"] == [632832]


@pytest.mark.matrix
def test_a_fresh_paddle_trace_equals_its_summary(tmp_path):
    need_module("paddle")
    report = run_profiled("profiled_paddle.py", tmp_path)
    assert_equals_paddles_summary(report, (tmp_path / "summary.txt").read_text())
    assert report.steps.count == 3
    assert {call.module for call in report.calls if call.operator == "layer_norm"} == {"LayerNorm"}
