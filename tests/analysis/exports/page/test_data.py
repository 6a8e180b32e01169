"""The page's figures for a range and a rank, as its scripts work them out in Chromium, beside the report's."""

import random
import shlex
from itertools import pairwise
from pathlib import Path

import pytest

from opprofd.analysis.exports.html.data import PageData, job, page_data, plan
from opprofd.analysis.loading import load
from opprofd.analysis.recording import Recording
from opprofd.analysis.window.history import History
from opprofd.analysis.window.stacks import Frame
from opprofd.common.units import MS
from opprofd.protos.v1.common_pb2 import ROLE_LAUNCHER
from tests.diagnosis import stored
from tests.support.cli import opprofd, opprofd_json
from tests.support.export_profiles import profile_of
from tests.support.made_windows import INTERVAL_NS, START_NS, arbitrary, record
from tests.support.page_model import Model, differences, random_selection
from tests.support.stepping_windows import BATCH, FORWARD, REDUCE, USUAL, stepping, worker

pytestmark = pytest.mark.external

FIXTURES = Path(__file__).parents[3] / "fixtures"
SLOWER = (("aten::mm", FORWARD, 500), ("(python)", FORWARD, 100), ("poll", BATCH, 1400))
# These rest on the breakdown, or are means over a time that is not quite the window's.
NOT_ADDITIVE = ("breakdown", "workers", "host", "ranks", "communication-where", "threads holds", "stacks")


@pytest.fixture
def model(browser):
    return Model(browser)


def at(interval):
    return (START_NS + interval * INTERVAL_NS) // MS


def timed(window, sequence):
    window.sequence, window.start_unix_ns = sequence, at(sequence - 1) * MS
    return window


def run_of(count, parts=USUAL, step_ms=100, first=1, **identity):
    return [timed(stepping(parts, step_ms, **identity).window, n) for n in range(first, first + count)]


def opened(model, path, windows=None):
    if windows:
        record(path, sorted(windows, key=lambda window: window.sequence))
    return model.open(page_data(load([path])))


@pytest.mark.parametrize(
    "name", ["generate", "uneven_batches", "shape_grows_traced", "sleeping_workers", "deadlock", "kept_graph"]
)
def test_any_range_and_rank_of_a_short_recording_has_the_report_s_figures(model, tmp_path, name):
    (only,), rng = opened(model, tmp_path / "run.opprof", stored.read(name)), random.Random(name)
    assert len(only["edges"]) > 4
    for selection in [{}, *(random_selection(rng, only) for _ in range(3))]:
        view = model.view(**selection)
        assert view["isExact"] and view["tables"] and not differences(view), selection


@pytest.mark.parametrize("file", ["format1.opprof", "traces/paddle_dynamic.json.gz"])
def test_so_has_a_recording_of_the_last_release_and_a_trace_file(model, file):
    (only,) = opened(model, FIXTURES / file)
    view = model.view(**random_selection(random.Random(0), only))
    assert view["host"] and not differences(view)


def test_its_command_prints_the_same(model, tmp_path):
    (only,) = opened(model, tmp_path / "a run's.opprof", stored.read("slow_shard"))
    view = model.view(since=only["edges"][2] + 300, until=only["edges"][5] - 300, rank="1")
    assert view["selection"] == {
        "job": "job",
        "since": only["edges"][2],
        "until": only["edges"][5],
        "rank": "1",
    }
    report = opprofd_json(*shlex.split(view["command"])[1:])
    assert {row["rank"] for row in report["processes"]} == {1}
    assert view["durationMs"] == pytest.approx(report["duration_ms"])
    assert view["steps"]["mean_ms"] == report["steps"]["mean_ms"]
    assert (view["limit"]["by"], view["limit"]["share"]) == pytest.approx(
        (report["limit"]["by"], report["limit"]["share"])
    )


def test_slices_of_a_real_recording_add_up_to_the_report_but_for_the_breakdown(model, tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "ROWS_IN_RANGES", 0)
    monkeypatch.setattr(plan, "ROWS_IN_SHORT_RUNS", 0)
    (only,) = opened(model, tmp_path / "run.opprof", stored.read("fsdp"))
    view = model.view(since=only["edges"][1])
    assert not view["isExact"]
    assert not [pair for pair in differences(view) if not pair[0].startswith(NOT_ADDITIVE)]


def test_a_long_run_is_added_up_from_its_slices(model, tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "ROWS_IN_RANGES", 50_000)
    launcher = run_of(
        400, [("child", (Frame("launch", "/w/launch.py", 3),), 2000)], None, pid=9, role=ROLE_LAUNCHER
    )
    windows = [*launcher, *(timed(worker(300, rank=0), n) for n in range(1, 401))]
    for rank in (0, 1):
        windows += run_of(170, pid=100 + rank, rank=rank) + run_of(
            230, SLOWER, 200, 171, pid=100 + rank, rank=rank
        )
    (only,), rng = opened(model, tmp_path / "run.opprof", windows), random.Random(1)
    assert only["edges"] == [at(n) for n in range(0, 401, 8)]
    views = [model.view(**random_selection(rng, only)) for _ in range(8)]
    assert sum(not view["isExact"] for view in views) > 3
    assert not [pair for view in views for pair in differences(view)]
    series = model.ask("return run.series({rank: '1'})")
    assert series["step_ms"][20:23] == pytest.approx([100, 16_000 / 100, 200])
    waiting = next(one for one in series["activities"] if one["activity"] == "data")
    assert (waiting["step_ms"][0], waiting["step_ms"][-1]) == pytest.approx((40, 140))


def test_slices_stay_even_where_the_interval_grows_and_a_launcher_s_windows_end_first(model, tmp_path):
    def lasting(window, start, stop, early_ns=0):
        window.start_unix_ns, window.duration_ns = at(start) * MS, (stop - start) * INTERVAL_NS - early_ns
        return window

    stops = [*range(1, 61), *range(63, 91, 3)]
    spans = list(pairwise([0, *stops]))
    launcher = run_of(len(spans), USUAL, None, pid=9, role=ROLE_LAUNCHER)
    windows = [lasting(one, *span) for one, span in zip(run_of(len(spans), rank=0), spans, strict=True)]
    windows += [lasting(one, n * 3, n * 3 + 3, 5 * MS) for n, one in enumerate(launcher[:30])]
    (only,) = opened(model, tmp_path / "run.opprof", windows)
    assert only["edges"] == [at(n) for n in (*range(0, 60, 4), *range(60, 91, 3))]
    view = model.view(since=at(52), until=at(69))
    assert view["isExact"] and not differences(view)


def test_rows_that_are_cut_stay_in_the_sums(model, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "MOST_ROWS", 8)
    opened(model, tmp_path / "run.opprof", stored.read("tiny_transformer"))
    view = model.view()
    operators = next(table for table in view["tables"] if table["id"] == "operators")
    assert len(operators["rows"]) == 9 and "(other)" in [row[0] for row in operators["rows"]]
    assert sum(row[1] for row in operators["rows"]) == pytest.approx(1)
    assert not [
        pair for pair in differences(view) if pair[0].startswith(("stacks", "host activity", "steps"))
    ]


def test_the_straggler_is_the_rank_with_most_work_of_its_own(model, tmp_path):
    def rank(number, work_ms):
        parts = [("aten::mm", FORWARD, work_ms), ("lock", REDUCE, 2000 - work_ms)]
        return run_of(4, parts, pid=100 + number, rank=number)

    opened(model, tmp_path / "run.opprof", rank(0, 1000) + rank(1, 1900) + rank(2, 1000))
    own, *_ = model.ask("return run.heat({}).measures")
    assert own["values"] == [pytest.approx([ms] * 4) for ms in (50, 95, 50)]
    slowest = model.view(since=at(1))["slowest"]
    assert (slowest["id"], slowest["own_ms"], slowest["median_own_ms"]) == (
        "1",
        pytest.approx(95),
        pytest.approx(50),
    )


def test_jobs_in_one_recording_are_kept_apart(model, tmp_path):
    windows = []
    for pid, step_ms in ((100, 100), (200, 250)):
        for window in run_of(4, step_ms=step_ms, pid=pid, rank=0, attachment=f"a{pid}"):
            window.process.job.id, window.process.job.user = f"j{pid}", "ann"
            windows.append(window)
    jobs = opened(model, tmp_path / "run.opprof", windows)
    views = [model.view(job=one["id"], since=at(1)) for one in jobs]
    assert [(view["steps"]["count"], view["steps"]["mean_ms"]) for view in views] == [(60, 100), (24, 250)]
    assert not [pair for view in views for pair in differences(view)]


DIFF = """
const diff = run.diff(...arguments), { a, b } = diff.stacks("wall");
const total = ({ owners, scale }) => owners.flatMap(({ ms }) => ms).reduce((sum, ms) => sum + ms * scale, 0);
return [diff.per, diff.tables[0].rows.map((row) => [row[0], ...row.slice(2, 5)]), total(a), total(b), diff.command];
"""


def test_two_ranges_are_compared_in_milliseconds_a_step(model, tmp_path):
    opened(model, tmp_path / "run.opprof", run_of(10) + run_of(12, SLOWER, 200, 11))
    per, rows, before_ms, after_ms, command = model.ask(DIFF, {"until": at(10)}, {"since": at(10)})
    assert (per, before_ms, after_ms) == ("step", pytest.approx(100), pytest.approx(200))
    assert rows[0] == pytest.approx(["waiting for data", 40, 140, 100])
    assert [row[-1] for row in rows[1:]] == pytest.approx([0, 0])
    first = opprofd_json(*shlex.split(command)[1:])["breakdown"][0]
    assert rows[0] == pytest.approx([first[key] for key in ("name", "before_ms", "after_ms", "delta_ms")])


def test_steps_of_different_units_are_compared_by_the_second(model, tmp_path):
    other = run_of(3, SLOWER, 200)
    for window in other:
        window.steps.loops[0].unit = "serve.py:23"
    record(tmp_path / "a.opprof", run_of(5)), record(tmp_path / "b.opprof", other)
    a, b = model.open(page_data(load([tmp_path / "a.opprof"]), against=load([tmp_path / "b.opprof"])))
    per, rows, before_ms, after_ms, _ = model.ask(DIFF, {"job": a["id"]}, {"job": b["id"]})
    assert (per, before_ms, after_ms) == ("second", pytest.approx(1000), pytest.approx(1000))
    assert rows[0] == pytest.approx(["waiting for data", 400, 700, 300])


def test_diff_writes_a_page_of_two_checkouts_whose_lines_match(browser, tmp_path):
    moved = run_of(5, SLOWER, 200)
    for window in moved:
        strings = window.stack_table.strings
        strings[:] = [text.replace("/w/", "/elsewhere/") for text in strings]
    a, b, page = tmp_path / "a.opprof", tmp_path / "b.opprof", tmp_path / "diff.html"
    record(a, run_of(5)), record(b, moved)
    assert "waiting for data" in opprofd("diff", a, b, "--html", page, "--fail-above", "10%", code=3).stdout
    assert "already exists" in opprofd("diff", a, b, "--html", page, code=2).stderr
    browser.open(page.as_uri())
    first = browser.one("#diff tbody tr").text
    assert all(text in first for text in ("waiting for data", "train.py:15", "40.0 ms", "140 ms"))


def test_a_growing_recording_is_read_only_where_it_grew(model, tmp_path, monkeypatch):
    path, live, reads = tmp_path / "run.opprof", PageData(None), []
    record(path, run_of(8) + run_of(2, SLOWER, 200, 9))
    live.of(load([path], until=at(9) * MS))
    profile, total = load([path]), Recording.total
    assert profile.reports
    monkeypatch.setattr(Recording, "total", lambda *arguments: reads.append(1) or total(*arguments))
    model.open(live.of(profile))
    assert len(reads) == 10  # the ranges that end with the new window
    assert not differences(model.view(since=at(3))) and not differences(model.view(since=at(3), until=at(7)))


def test_a_live_page_makes_few_parts_at_a_time_though_its_history_is_merged(model, monkeypatch):
    history, live, made, counts = History(), PageData(1000), [], []
    monkeypatch.setattr(
        job, "part_of", lambda *arguments, make=job.part_of: made.append(1) or make(*arguments)
    )
    for window in run_of(200) + run_of(20, SLOWER, 200, 201):
        history.add(window)
        if window.sequence > 200:
            made.clear()
            data = live.of(profile_of(history.windows()))
            counts.append(len(made))
    assert (
        max(counts[1:]) <= 2 + 9 and counts[0] == 26 + 1 + 9
    )  # slices, the whole, and what 1,000 rows allow
    assert model.open(data)[0]["edges"] == [at(n) for n in (*range(0, 220, 8), 220)]
    steps = model.view(since=at(8), until=at(216))["steps"]
    assert (steps["count"], steps["max_ms"]) == (192 * 20 + 16 * 10, 200)


@pytest.mark.parametrize("seed", range(6))
def test_windows_with_any_numbers_in_every_field_give_a_page(model, seed):
    windows = [arbitrary(n, seed * 10 + n, pid=100 + rank, rank=rank) for n in (1, 2, 3) for rank in (0, 1)]
    for one in model.open(page_data(profile_of(windows))):
        selection = random_selection(random.Random(seed), one)
        assert model.view(**selection)["tables"]
        asked = "const [one] = arguments; return [run.series(one), run.heat(one), run.diff({}, one).tables]"
        assert len(model.ask(asked, selection)[0]["step_ms"]) == len(one["edges"]) - 1
