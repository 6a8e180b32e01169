"""`report` and `diff` as a user runs them, on made-up recordings and traces."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len
from rich.console import Console

from opprofd.analysis.loading import load
from opprofd.analysis.loading.times import parse_time
from opprofd.analysis.recording import RecordingWriter
from opprofd.analysis.report import build_report
from opprofd.analysis.views import VIEWS, table
from opprofd.analysis.window import add_duration
from opprofd.analysis.window.stacks import Frame
from opprofd.cli.views.tables import print_tables
from opprofd.common.errors import NotFoundError, UsageError
from opprofd.common.text import printable
from opprofd.common.units import MS, SECOND
from tests.support.cli import opprofd, opprofd_json
from tests.support.made_windows import OPERATORS, START_NS, arbitrary, blank, record, sampled
from tests.support.stepping_windows import worker

HOSTILE = "=a;b \"q\" 'r'\n模型\x1b[31m[bold]</script>\u202e\0"
MINUTE = 60 * SECOND


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """Two minutes of two ranks. Rank 1 slows down half way."""
    slow = {"step_ms": 150, "weights": OPERATORS | {"aten::add": 75}}
    with RecordingWriter(tmp_path_factory.mktemp("report") / "run.opprof", is_latest=False) as writer:
        for n in range(1, 61):
            writer.add([sampled(n, rank=0), sampled(n, pid=101, rank=1, **(slow if n > 30 else {}))])
    return writer.path


def write_trace(path, rank=0):
    """mul: 3 calls of 2 ms on one thread. add: 1 of 4 ms and 3 of 0.1 ms on another."""
    calls = [("mul", 1, 2000)] * 3 + [("add", 2, 4000)] + [("add", 2, 100)] * 3
    events = [
        {
            "ph": "X",
            "cat": "cpu_op",
            "name": name,
            "pid": 1,
            "tid": tid,
            "ts": 1e6 + 5000 * n,
            "dur": us,
            "args": {},
        }
        for n, (name, tid, us) in enumerate(calls)
    ]
    path.write_text(
        json.dumps({"schemaVersion": 1, "distributedInfo": {"rank": rank}, "traceEvents": events})
    )
    return path


def test_the_one_line_form(tmp_path):
    assert opprofd("report", write_trace(tmp_path / "t.json"), "--view", "oneline").stdout.splitlines() == [
        "Operator[mul]: totalExec: 6 ms Ratio[totalExec/total_time]: 58.2524 % aveExec[ms]: 2 Num Execs: 3",
        "Operator[add]: totalExec: 4.3 ms Ratio[totalExec/total_time]: 41.7476 % aveExec[ms]: 1.075 Num Execs: 4",
    ]


def test_sort_keys_and_units(tmp_path):
    report = load([write_trace(tmp_path / "t.json")]).report
    firsts = {
        "mul": ("total", "CPUTotal", "ave", "SortedKeys.CPUAvg", "min", "self_cpu_time_total"),
        "add": ("calls", "max", "CPUMax", "name"),
    }
    for name, keys in firsts.items():
        assert {table(report, "operators", key)[0].rows[0][0] for key in keys} == {name}
    [operators] = table(report, "OperatorView", unit="us")
    assert (
        dict(zip((c.key for c in operators.columns), operators.rows[0], strict=True))["traced_avg_us"] == 2000
    )
    assert "Not sorted by gpu_avg" in table(report, "operators", "GPUAvg")[0].note


def test_json_is_sorted_and_cut_and_split_by_thread(tmp_path):
    report = opprofd_json(
        "report", write_trace(tmp_path / "t.json"), "--sort", "calls", "--top", 1, "--per-thread"
    )
    assert [row["name"] for row in report["operators"]] == ["add"]
    assert [(row["tid"], row["operators"][0]["name"]) for row in report["per_thread"]] == [
        (1, "mul"),
        (2, "add"),
    ]


def test_ranks_that_share_a_pid_stay_apart(tmp_path, recording):
    first, second = (write_trace(tmp_path / f"{rank}.json", rank) for rank in (0, 1))
    assert [row.rank for row in load([f"a={first},b={second}"]).report.processes] == [0, 1]
    assert [row.rank for row in load([first, second], ranks=[1]).report.processes] == [1]
    assert [label for label, _, _ in load([f"a={first}", f"b={first}"]).captures()] == ["a", "b"]
    mixed = {row.name: row for row in load([first, recording]).report.operators}
    assert mixed["mul"].traced.calls == 3 and mixed["aten::mm"].sampled and not mixed["aten::mm"].traced
    assert [(row.name, row.traced.calls) for row in load([first], "4ms", "13ms").report.operators] == [
        ("mul", 2)
    ]


def test_ranges_and_ranks(recording):
    report = opprofd_json("report", recording, "--since", "00:01Z", "--until", "-20s", "--rank", 1)
    assert (report["start"], report["duration_ms"]) == ("2026-01-01T00:01:00.000Z", 40_000)
    assert report["steps"]["mean_ms"] == pytest.approx(150, rel=0.02) and len(report["processes"]) == 1
    with pytest.raises(NotFoundError, match="it runs from 202"):
        load([recording], "1h")
    with pytest.raises(NotFoundError, match=r"no rank 5.*it has rank 0, 1"):
        load([recording], ranks=[5])


def test_times():
    span = START_NS - 60 * MINUTE, START_NS + 300 * MINUTE  # over midnight
    expected = {
        "0": -60,
        "10m": -50,
        "-1h": 240,
        "03:10Z": 190,
        "23:30Z": -30,
        "22:00Z": -120,
        "04:10+01:00": 190,
    }
    expected |= {"2026-01-01T03:10:00.000Z": 190, "2026-01-01Z": 0}
    assert {text: (parse_time(text, "--since", span) - START_NS) / MINUTE for text in expected} == expected


@given(st.text("0123456789:-+.TZ hms", max_size=22) | st.text(max_size=8))
def test_any_text_is_a_time_or_a_usage_error(text):
    try:
        assert isinstance(parse_time(text, "--since", (START_NS, START_NS)), int)
    except UsageError as error:
        assert "--since" in error.cause


@pytest.mark.parametrize(
    "flags", ["--view x", "--sort x", "--unit x", "--since 25:00", "--since 1m --until 5s"]
)
def test_bad_flags_exit_with_2(recording, flags):
    assert "  -> " in opprofd("report", recording, *flags.split(), code=2).stderr


def test_an_empty_view_says_why_and_how(recording):
    report = load([recording]).report
    empty = {view: first.note for view in VIEWS if not (first := table(report, view)[0]).rows}
    assert all("`opprofd " in note for note in empty.values())
    assert all("--trace" in empty[view] for view in ("shapes", "calls", "oneline", "kernels", "ranges"))


@given(st.integers(0, 2**32), st.sampled_from([None, "calls", "gpu", "name"]))
def test_every_view_draws_whatever_is_known(seed, sort):
    report = build_report([arbitrary(1, seed)])
    for view in VIEWS:
        for drawn in table(report, view, sort, medium=("file", "terminal", "page")[seed % 3]):
            assert drawn.rows or drawn.note
            for row in drawn.rows:
                assert all(
                    isinstance(c.format(value), str) for c, value in zip(drawn.columns, row, strict=True)
                )


def hostile_window(scale=1):
    draft = blank(1)
    window, stack = draft.window, draft.stacks.index((Frame(HOSTILE, "/w/train.py", 1),))
    window.process.name, window.traced.captures, window.traced.steps = HOSTILE, 1, 1
    window.python.stacks.add(thread=HOSTILE, training=True, stack=stack, samples=50, wall_ns=SECOND)
    window.python.phases.add(name=HOSTILE, wall_ns=SECOND)
    window.host_figures.threads.add(tid=2, name=HOSTILE, cpu_ns=MS)
    window.gpus.add(uuid="GPU-1", name=HOSTILE)
    window.sources.add(name="native", reason=HOSTILE)
    traced = window.traced
    traced.allocations.add(operator=HOSTILE)
    for timing in (
        traced.operators.add(name=HOSTILE, self_ns=scale * MS).cpu,
        traced.calls.add(operator=HOSTILE, shapes="[[2]]", stack=stack, self_ns=scale * MS).cpu,
        traced.kernels.add(name=HOSTILE, operator=HOSTILE).gpu,
        traced.ranges.add(name=HOSTILE).cpu,
        traced.collectives.add(name=HOSTILE).cpu,
    ):
        add_duration(timing, scale * MS)
    return window


def test_names_are_intact_and_inert_in_every_view(tmp_path, capsys):
    path, slower = (record(tmp_path / f"{scale}.opprof", [hostile_window(scale)]) for scale in (1, 3))
    report = build_report([hostile_window(), worker(101, frames=(Frame(HOSTILE, "/w/data.py", 1),))])
    for view in VIEWS.keys() - {"overview", "steps"}:
        print_tables(table(report, view, medium="terminal"), Console(markup=False))
        assert printable(HOSTILE) in capsys.readouterr().out, view
    outputs = (
        opprofd("report", path, "--view", ",".join(VIEWS)),
        opprofd("report", path, "--view", "stacks", "--per-thread"),
        opprofd("diff", path, slower, "--fail-above", "10%", code=3),
    )
    for result in outputs:
        assert printable(HOSTILE) in result.stdout and result.stdout.replace("\n", "").isprintable()
    assert opprofd_json("report", path)["stacks"][0]["frames"][0]["function"] == HOSTILE


def test_tables_fit_a_terminal(capsys):
    report = build_report([hostile_window()])
    for view in ("operators", "shapes", "calls", "kernels", "ranges"):
        print_tables(table(report, view, medium="terminal"), Console(force_terminal=True, width=80))
        lines = re.sub(r"\x1b\[\d+m", "", capsys.readouterr().out).splitlines()
        assert max(map(cell_len, lines)) <= 80 and any("…" in line for line in lines)


def test_diff_of_two_ranges_or_ranks(recording):
    halves = ("--until-a", "1m", "--since-b", "1m", "--fail-above", "10%")
    result = opprofd("diff", recording, *halves, "--rank", 1, code=3)
    assert (
        re.search(r"throughput: 10 -> 6\.\d+ steps/s", result.stdout)
        and "Breakdown, per step" in result.stdout
    )
    assert re.search(r"slower +aten::add\n", result.stdout) and "FAILED" in result.stdout
    assert "passed" in opprofd("diff", recording, *halves, "--rank", 0).stdout
    diff = opprofd_json("diff", recording, "--rank-a", 0, "--rank-b", 1, "--since", "1m", "--top", 1)
    assert diff["step"]["change"] == pytest.approx(0.5, abs=0.02) and not diff["failed"]
    assert [row["name"] for row in diff["sections"][0]["rows"]] == ["aten::add"]
    opprofd("diff", recording, code=2)


def test_the_overview_takes_a_unit(recording):
    shown = opprofd("report", recording, "--unit", "us").stdout
    times = re.findall(r"[\d,.]+ (ns|us|ms|s|min)\b", shown[shown.index("OPERATOR") :])
    assert len(times) > 3 and set(times) == {"us"}


def test_the_rank_that_never_waits_is_listed_under_communication(recording):
    report = load([recording]).report
    assert [row[0] for row in table(report, "communication")[-1].rows] == [0, 1]
