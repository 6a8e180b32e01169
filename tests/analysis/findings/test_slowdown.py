"""Slowdowns, on scripted windows."""

import os
import random
import re
import subprocess
import sys

import pytest

from opprofd.analysis.findings import diagnose
from opprofd.analysis.findings.evidence.process_stats import JobStats
from opprofd.analysis.findings.evidence.progress.slow_period import slow_periods
from opprofd.analysis.window.history import History
from opprofd.common.units import MS, SECOND
from opprofd.protos.v1.common_pb2 import ROLE_WORKER
from tests.support.counted_windows import add_steps
from tests.support.made_windows import START_NS
from tests.support.scripted_loops import (
    Piece,
    collective,
    forward,
    healthy,
    loading,
    own,
    plain,
    sample,
    saving,
    seconds_of,
    steps,
    together,
    waiting_for_workers,
)


def kinds(windows):
    return [finding.kind for finding in diagnose(windows).findings]


def crowd(windows, share):
    """The scripted time is wall time, of which this share was spent waiting for a core."""
    for window in windows:
        thread = window.host_figures.threads[0]
        thread.run_queue_ns = int(thread.cpu_ns * share)
        thread.cpu_ns = window.host_figures.user_cpu_ns = thread.cpu_ns - thread.run_queue_ns
    return windows


@pytest.mark.parametrize("step_ms", [10, 200])
@pytest.mark.parametrize("seed", range(3))
def test_it_names_the_rows_that_grew(step_ms, seed):
    step = healthy(step_ms)
    windows = sample(steps(step, 5), 12, then=[*step, plain(2 * step_ms, "(python)")], seed=seed)
    (finding,) = diagnose(windows).findings
    assert (finding.kind, finding.function) == ("slowdown", "extra")
    assert finding.share == pytest.approx(2 / 3, abs=0.03)
    assert finding.step_ms == pytest.approx(2 * step_ms, rel=0.05)
    grown = re.fullmatch(
        r"Python in extra \(train.py:90\) is new, and takes (.*) ms a step", finding.evidence[0]
    )
    assert float(grown[1]) == pytest.approx(2 * step_ms, rel=0.2)
    assert re.search(r"at about \d\d:\d\d:\d\d \S+: ", finding.message)


def test_a_burst_of_queued_steps_is_no_usual_step_time():
    burst = [0.4] * 19
    windows = sample(steps(healthy(60), 12), 12)
    for index, window in enumerate(windows):
        window.ClearField("steps")
        add_steps(window, [1300, *burst] if index else burst)
    assert slow_periods(JobStats(windows).trainers[0]) == []


@pytest.mark.parametrize("seed", range(12))
def test_it_is_timed_to_within_a_step_or_two(seed):
    chance = random.Random(seed)
    step_ms, factor = chance.choice([20, 150, 700]), chance.uniform(1.8, 5)
    script = steps(healthy(step_ms), chance.uniform(5, 15))
    windows = sample(script, 36, then=[plain((factor - 1) * step_ms), *healthy(step_ms)], seed=seed)
    period, *_ = slow_periods(JobStats(windows).trainers[0])
    true_ns = START_NS + sum(piece.ms for piece in script) * MS
    assert abs(period.began_unix_ns - true_ns) < max(2 * step_ms * MS, SECOND / 10)
    assert period.factor == pytest.approx(factor, rel=0.05) and not period.gradual


@pytest.mark.parametrize("seconds", [12, 120])
def test_one_that_comes_little_by_little_is_called_so(seconds):
    count = 10 * seconds
    script = [piece for n in range(count) for piece in (*healthy(60), plain(150 * n / count))]
    finding = next(
        finding for finding in diagnose(sample(script, seconds)).findings if finding.kind == "slowdown"
    )
    assert finding.function == "extra" and "steadily" in finding.message


def test_a_gradual_one_compares_the_first_third_with_the_last():
    script = [piece for n in range(200) for piece in (*healthy(50), plain(3 * n))]
    windows = sample(script, 12)
    period, *_ = slow_periods(JobStats(windows).trainers[0])
    true_ms = [JobStats(part).trainers[0].steps.mean_ms for part in (windows[:2], windows[4:])]
    assert [period.before_ns / MS, period.after_ns / MS] == pytest.approx(true_ms, rel=0.02)


def test_the_workers_line_that_grew_is_named_and_not_its_busiest():
    decode = Piece(150, (own("__getitem__", 5), own("decode", 70)), "(python)")
    fetch = Piece(120, (own("__getitem__", 6), own("fetch", 75)))
    worker = sample(steps([decode], 8), 16, then=[decode, fetch], pid=200, role=ROLE_WORKER)
    for window in worker:
        window.process.parent_pid = 100
    trainer = sample(steps(healthy(150), 8), 16, then=[waiting_for_workers(120), *healthy(150)])
    finding = diagnose(together(trainer, worker)).findings[0]
    assert (finding.kind, finding.pid, finding.function) == ("slowdown", 200, "fetch")


def test_the_rank_that_slowed_is_named():
    step = healthy(100)
    later = [[*step, collective(200)], [plain(200, "(python)"), *step]]
    windows = together(
        *(sample(steps(step, 6), 12, then=later[rank], pid=rank + 1, rank=rank) for rank in (0, 1))
    )
    finding = diagnose(windows).findings[0]
    assert (finding.kind, finding.rank, finding.function) == ("slowdown", 1, "extra")


def test_a_busy_neighbour_is_no_slowdown():
    windows = sample(steps(healthy(100), 6), 12, then=healthy(300))
    assert kinds(windows) == ["slowdown"]
    crowd(windows[3:], 2 / 3)
    (finding,) = diagnose(windows).findings
    assert (finding.kind, finding.file) == ("cpu_contention", "") and "steps went from" in finding.message
    assert seconds_of(finding) == pytest.approx((6, 12), abs=0.4)


def test_findings_with_the_figures_of_a_slowdown_have_its_time():
    step = [*healthy(30), loading(150)]
    assert list(map(seconds_of, diagnose(sample(step, 12)).findings)) == [None]
    windows = sample(steps(step, 12), 24, then=[*step, plain(200, "(python)"), saving(150)])
    slowdown, *others = diagnose(windows).findings
    assert seconds_of(slowdown) == pytest.approx((12, 24), abs=0.7)
    assert {one.kind: seconds_of(one) for one in others} == {
        "checkpoint": seconds_of(slowdown),
        "data_loading": seconds_of(slowdown),
    }


def test_a_busy_neighbour_hides_no_slowdown():
    step = healthy(100)
    windows = sample(steps(step, 6), 12, then=[*step, plain(300, "(python)")])
    crowd(windows[:3], 0.4), crowd(windows[3:], 0.6)
    assert kinds(windows)[0] == "slowdown"


def test_a_busy_neighbour_does_not_make_a_sudden_one_look_gradual():
    own_ms, waits = [90] * 3 + [300] * 3, [0.1, 0.5, 0.65, 0, 0.2, 0.4]
    script = [
        piece for ms, wait in zip(own_ms, waits, strict=True) for piece in steps(healthy(ms / (1 - wait)), 2)
    ]
    windows = sample(script, 12)
    for window, wait in zip(windows, waits, strict=True):
        crowd([window], wait)
    assert not any(period.gradual for period in slow_periods(JobStats(windows).trainers[0]))


def test_all_rows_alike_must_slow_by_much_or_for_long():
    assert not kinds(sample(steps(healthy(100), 6), 12, then=healthy(165), hz=100))
    assert kinds(sample(steps(healthy(100), 130), 260, then=healthy(130), hz=5)) == ["slowdown"]


def test_without_counted_steps_there_is_none():
    step = healthy(100)
    assert "slowdown" not in kinds(sample(steps(step, 5), 12, then=[*step, plain(200)], counted=False))


@pytest.mark.parametrize("step_ms", [10, 200])
def test_a_speed_up_is_no_slowdown(step_ms):
    step = healthy(step_ms)
    assert not kinds(sample(steps([loading(2 * step_ms), *step], 6), 12, then=step))


@pytest.mark.parametrize("step_ms", [15, 300])
def test_a_slow_spell_shows_in_merged_history(step_ms):
    step, history = healthy(step_ms), History(recent=16, per_level=32)
    script = steps(step, 400) + steps([*step, plain(step_ms, "(python)")], 200)
    for window in sample(script, 900, then=step):
        history.add(window)
    finding = diagnose(history.windows()).findings[0]
    assert (finding.kind, finding.function) == ("slowdown", "extra") and "between" in finding.message


@pytest.mark.parametrize("step_ms", [15, 300])
def test_evaluations_in_merged_history_are_no_slowdown(step_ms):
    history = History(recent=16, per_level=8)
    for window in sample([*steps(healthy(step_ms), 300), forward(150_000, line=30)], 1300):
        history.add(window)
    assert "slowdown" not in kinds(history.windows())


@pytest.mark.parametrize("zone", ["UTC0", "JST-9", "<+0545>-5:45"])
def test_its_time_carries_the_zone_and_can_be_given_to_since(zone):
    code = "from opprofd.analysis.findings.wording import clock; from opprofd.analysis.loading import times; "
    code += f"print(said := clock({START_NS}), times.parse_time(said, '--since', ({START_NS}, {START_NS})))"
    said = subprocess.check_output(
        [sys.executable, "-c", code], env={**os.environ, "TZ": zone}, text=True
    ).split()
    assert said[1] in zone and int(said[2]) == START_NS


@pytest.mark.parametrize("workers", [2, 3, 4])
def test_batches_that_come_in_bursts_hide_none(workers):
    step = healthy(150)
    burst = [waiting_for_workers(250 * workers), *step * workers]
    assert kinds(sample(steps(step, 6), 14, then=burst))[0] == "slowdown"


def test_a_wait_that_was_most_of_the_step_already_can_grow():
    windows = sample(steps([*healthy(20), plain(200)], 6), 12, then=[*healthy(20), plain(360)])
    assert "slowdown" in kinds(windows)


@pytest.mark.parametrize("seed", range(4))
def test_bursts_of_steps_give_their_mean_and_only_the_row_that_grew(seed):
    step = [plain(145, function="pace"), *healthy(5)]
    windows = sample(steps(step, 6), 12, then=[plain(500, "(python)"), *step, *step], hz=15, seed=seed)
    finding = diagnose(windows).findings[0]
    assert finding.step_ms == pytest.approx(250, rel=1 / 8)  # of nine steps, one may lack its pair
    assert not any("pace" in text and "went from" in text for text in finding.evidence)
