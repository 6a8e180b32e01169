"""One count in one unit, however many sources could give it."""

import pytest

from opprofd.analysis.findings import diagnose
from opprofd.analysis.report import build_report
from opprofd.analysis.steps.summary import step_ms, step_summary
from opprofd.analysis.window.merge import merge
from opprofd.analysis.window.parts import TABLES_ONLY, keep_parts
from opprofd.analysis.window.stacks import Frame
from opprofd.common.units import SECOND
from opprofd.daemon.api.metrics.series import SeriesGroup
from opprofd.protos.v1.inspect_pb2 import SOURCE_STATE_OK
from opprofd.protos.v1.verdict_pb2 import OUTCOME_HUNG
from tests.support.counted_windows import OPTIMIZER, add_steps, counted
from tests.support.made_windows import sampled
from tests.support.scripted_loops import Piece, plain, sample


def summary(windows):
    return step_summary(merge(windows))


def bare(sequence, **identity):
    return sampled(sequence, None, **identity)


@pytest.mark.parametrize(
    ("sources", "unit", "count"),
    [
        (["passes", "agent", "serve.py:23"], "serve.py:23", 4),
        (["passes", "agent"], OPTIMIZER, 10),
        (["passes"], "backward pass", 40),
    ],
)
def test_the_report_and_the_metrics_have_the_best_count(sources, unit, count):
    window, group = bare(1), SeriesGroup()
    for name in sources:
        steps = {"passes": 40, "agent": 10}.get(name, 4)
        add_steps(window, [2000 / steps] * steps, name)
    found = summary([window])
    assert (found.method, found.unit, found.count, found.mean_ms) == ("counted", unit, count, 2000 / count)
    group.add(window)
    assert [(dict(s.labels), s.value) for s in group.samples(all_gpus=True) if s.name == "steps_total"] == [
        ({"method": "counted", "unit": unit}, count)
    ]


def test_metrics_count_no_step_twice_when_the_source_changes():
    windows = [add_steps(bare(1), [500] * 4, "agent"), bare(2), add_steps(bare(3), [500] * 8)]
    for run in windows[2].steps.loops[0].times.run_series:
        run.end_unix_ns -= 2 * SECOND
    windows[1].sources.add(name="trace", state=SOURCE_STATE_OK)
    add_steps(windows[1], [100] * 20, "passes")
    group = SeriesGroup()

    def totals(window):
        group.add(window)
        return [s.value for s in group.samples(all_gpus=True) if s.name == "steps_total"]

    assert list(map(totals, windows)) == [[4], [4], [8]]
    assert totals(add_steps(bare(4), [1000] * 2, "train.py:9")) == [2]


@pytest.mark.parametrize(("early", "unit", "mean_ms"), [(2, OPTIMIZER, 100), (8, "train.py:9", 1000)])
def test_a_line_that_changed_is_chosen_by_time_and_shows_no_slowdown(early, unit, mean_ms):
    windows = counted([100] * 20 * (10 - early)) + counted(
        [1000] * 2 * early, "train.py:9", 9, start=11 - early
    )
    report = build_report(merge(windows), windows)
    assert (report.steps.unit, report.steps.mean_ms, report.steps.count) == (unit, mean_ms, 16_000 // mean_ms)
    assert report.steps.frame.line == (13 if unit == OPTIMIZER else 9)
    assert {point.step_ms for point in report.timeline} == {mean_ms}
    assert "slowdown" not in [finding.kind for finding in diagnose(windows).findings]


def test_a_watchpoint_that_saw_little_gives_way_to_the_agent():
    windows = counted([100] * 200, "agent")
    add_steps(windows[0], [1000], "train.py:9")
    assert (summary(windows).unit, summary(windows).count) == (OPTIMIZER, 200)


def test_passes_have_no_extremes_for_the_timer_to_show():
    windows = counted([100] * 200, "passes")
    for window in windows:
        window.steps.backward_passes.durations.ClearField("min_ns")
    add_steps(windows[-1], [100] * 5, "agent")
    assert (summary(windows).unit, summary(windows).timer) == ("backward pass", None)


def test_ranks_are_compared_only_within_the_commonest_unit():
    ranks = [([100] * 20, OPTIMIZER), ([125] * 16, OPTIMIZER), ([1000] * 2, "train.py:9")]
    found = summary([add_steps(bare(1, pid=pid), *steps) for pid, steps in enumerate(ranks)])
    assert (found.unit, found.mean_ms) == (OPTIMIZER, 125)


def test_bursts_show_both_loops_and_the_agents_figures_are_in_the_one_unit():
    window = add_steps(bare(1), [500] * 4, "ppo.py:30", 30)
    add_steps(window, [62.5] * 32, inner=True)
    add_steps(window, [62.5] * 32, "agent")
    window.traced.steps, window.steps.reader.count = 8, 32
    found = summary([window])
    assert (found.count, found.inner.unit, found.inner.count) == (4, OPTIMIZER, 32)
    assert (found.inner.per_step, summary([window] * 13).inner.per_step) == (None, pytest.approx(8))
    assert (found.traced, found.timer.batch_cost.avg, found.timer.reader_cost) == (1, 500, None)


def test_the_pauses_of_a_duty_cycle_are_no_part_of_a_step():
    windows = [add_steps(bare(sequence), [700]) for sequence in range(1, 600, 30)]
    assert (step_ms(merge(windows)[0]), summary(windows).overdue_ms) == (700, None)


def test_a_job_that_stopped_stepping_keeps_its_step_time_but_scales_no_shares():
    windows = counted([100] * 60) + [add_steps(bare(sequence), []) for sequence in range(4, 14)]
    assert (summary(windows).mean_ms, summary(windows).overdue_ms) == (100, 19_800)
    assert step_ms(merge(windows)[0]) is None


@pytest.mark.parametrize(("file", "scale_ms"), [("<frozen importlib._bootstrap>", 200), ("/w/data.py", None)])
def test_a_long_start_does_not_shrink_the_rows_of_the_loop(file, scale_ms):
    starting = sample([Piece(1000, (Frame("load", file, 1),), "(python)")], 20)
    windows = starting + counted([100] * 200, start=11)
    assert summary(windows).mean_ms == 100
    assert step_ms(merge(windows)[0]) == (scale_ms and pytest.approx(scale_ms, rel=0.01))


def test_the_time_to_find_the_loop_changes_nothing():
    assert step_ms(merge([bare(1), bare(2), *counted([100] * 80, start=3)])[0]) == 100


def test_an_old_estimate_shows_with_its_unit_unless_there_is_a_count():
    window = bare(1)
    window.steps.estimated_microsteps, window.steps.estimated_ns = 2_500_000, SECOND
    assert (summary([window]).unit, summary([window]).mean_ms) == ("loop cycle", 400)
    window.python.phases.add(name="backward", wall_ns=1)
    assert (summary([window]).method, summary([window]).unit) == ("estimated", "backward pass")
    assert summary([add_steps(window, [10], "passes")]).method == "counted"


def test_a_subscriber_without_stacks_still_gets_the_watched_line():
    window = add_steps(bare(1), [500] * 4)
    keep_parts(window, frozenset(TABLES_ONLY))
    assert summary([window]).frame.line == 13 and len(window.stack_table.frames) == 1


@pytest.mark.parametrize(("unit", "hung"), [(OPTIMIZER, False), ("passes", False), ("train.py:15", True)])
def test_steps_prove_progress_but_a_loop_that_only_polls_does_not(unit, hung):
    windows = [add_steps(window, [500] * 4, unit) for window in sample([plain(60_000)], 12)]
    assert (diagnose(windows).outcome == OUTCOME_HUNG) == hung


@pytest.mark.parametrize(
    ("round_ms", "cpu_ms", "hung"), [(100, 1.1, False), (100, 0.1, True), (2, 0.05, True), (1000, 3, True)]
)
def test_cpu_time_shows_the_brief_work_that_samples_miss_between_sleeps(round_ms, cpu_ms, hung):
    rounds = 2000 // round_ms
    windows = [add_steps(w, [round_ms] * rounds, "train.py:15") for w in sample([plain(60_000)], 12)]
    for window in windows:
        del window.host_figures.threads[:]
        window.host_figures.threads.add(tid=window.python.stacks[0].tid, cpu_ns=round(rounds * cpu_ms * 1e6))
    assert (diagnose(windows).outcome == OUTCOME_HUNG) == hung
