import queue
from itertools import pairwise

import pytest

from opprofd.analysis.findings import diagnose
from opprofd.analysis.steps.estimate import LeastRates
from opprofd.analysis.steps.summary import step_summary
from opprofd.analysis.window import end_unix_ns
from opprofd.analysis.window.merge import merge
from opprofd.common.settings import make_settings
from opprofd.common.units import MS, SECOND
from opprofd.daemon.access.audit import Audit
from opprofd.daemon.access.policy import ANYONE
from opprofd.daemon.attachment import attachment, schedule, steady_state
from opprofd.daemon.attachment.budget import Budget
from opprofd.daemon.attachment.steady_state import steady_plan
from opprofd.daemon.node.node import Node
from opprofd.daemon.node.storage import LatestEvents
from opprofd.daemon.sources.base import Plan
from opprofd.protos.v1.inspect_pb2 import SOURCE_STATE_OK
from opprofd.protos.v1.service_pb2 import AttachRequest
from opprofd.protos.v1.window_pb2 import Window
from tests.support.jobs import PATIENCE_S, wait_until
from tests.support.scripted_loops import collective, forward, healthy, loading, plain, sample, steps, together

FULL, HALF, FLOOR = Plan(50, 100), Plan(25, 50), Plan(20, 50)


def costing(**percents):
    window = Window(duration_ns=SECOND)
    for name, percent in percents.items():
        window.sources.add(name=name, cost_cpu_ns=round(percent * SECOND / 100))
    return window


@pytest.mark.parametrize(
    ("window", "used", "least", "plan"),
    [
        (costing(python=1.1, native=0.8), FULL, LeastRates(), FULL),
        (costing(python=1.1, native=0.8, host=0.5), FULL, LeastRates(), Plan(25, 100)),
        (costing(python=30, native=0.8), FULL, LeastRates(), FLOOR),
        (costing(python=30, native=0.8), FULL, LeastRates(python_hz=22), HALF),
        (costing(python=30, native=0.8), FULL, LeastRates(python_hz=30), Plan(50, 50)),
        (costing(python=30, native=0.8), FULL, LeastRates(native_hz=60), Plan(20, 100)),
        (costing(python=1.3, native=0.4), HALF, LeastRates(), HALF),
        (costing(python=0.5, native=0.1), HALF, LeastRates(), FULL),
    ],
)
def test_a_rate_is_lowered_only_if_it_is_too_costly_and_not_needed(window, used, least, plan):
    assert steady_plan(window, used, least) == plan


def test_ranks_share_the_cost_that_is_not_their_own():
    window = costing(python=2.2, native=0.4)
    assert [steady_plan(window, HALF, LeastRates(), trainers) for trainers in (1, 8)] == [FLOOR, HALF]


@pytest.mark.parametrize("step_ms", [100, 170, 300, 1000])
@pytest.mark.parametrize("perf", [False, True])
def test_steps_are_still_timed_in_the_steady_state_and_its_start_is_no_slowdown(step_ms, perf):
    windows = sample(healthy(step_ms), 70, perf=perf, steady_state=True)
    assert step_summary(merge(windows[-6:])).mean_ms == pytest.approx(step_ms, rel=0.1)
    assert not diagnose(windows).findings


@pytest.mark.parametrize("seed", range(6))
def test_a_step_with_one_brief_part_keeps_the_rate_that_it_needs(seed):
    windows = sample([loading(320), *healthy(80)], 70, seed=seed, steady_state=True)
    assert step_summary(merge(windows[-9:])).mean_ms == pytest.approx(400, rel=0.1)


@pytest.mark.parametrize("seed", [2, 5, 7])
def test_evaluations_that_short_windows_fell_between_are_no_slowdown(seed):
    windows = sample([*steps(healthy(120), 3), forward(2000, 30)], 76, seed=seed, steady_state=True)
    assert "slowdown" not in {finding.kind for finding in diagnose(windows).findings}


def test_a_rank_whose_long_window_is_still_on_its_way_has_not_left_the_job():
    def rank(number, seconds, stuck_in):
        script = steps(healthy(100), 10)
        return sample(script, seconds, then=[stuck_in], steady_state=True, pid=100 + number, rank=number)

    windows = together(rank(0, 46, collective(1e9)), rank(1, 40, plain(1e9)))
    (finding,) = diagnose(windows).findings
    assert (finding.kind, finding.rank, finding.function) == ("hang", 1, "extra")


@pytest.mark.parametrize("step_ms", [10, 100, 400])
def test_a_slowdown_is_found_in_the_steady_state(step_ms):
    slower = [*healthy(step_ms), plain(1.5 * step_ms, "(python)")]
    windows = sample(steps(healthy(step_ms), 40), 64, then=slower, steady_state=True)
    assert diagnose(windows).findings[0].kind == "slowdown"


@pytest.mark.parametrize("flags", [{"rate": 50}, {"trace": True}, {"on_hang": "5s"}])
def test_what_the_user_waits_for_or_has_set_is_left_alone(flags):
    assert schedule.allows_steady_state(make_settings(duration="1h"))
    assert not schedule.allows_steady_state(make_settings(**flags))


def test_a_real_attachment_enters_the_steady_state_without_a_gap_and_leaves_it_for_a_watcher(
    start_job, monkeypatch
):
    monkeypatch.setattr(schedule, "INTERVAL_NS", 400 * MS)
    monkeypatch.setattr(attachment, "FULL_RATE_NS", SECOND)
    monkeypatch.setattr(steady_state, "PROCESS_CORES", 0)
    job, messages, windows = start_job("numpy_loop.py"), queue.SimpleQueue(), []
    node = Node("n1", ANYONE, Budget(1), LatestEvents(), Audit())
    node.sinks.append(messages.put)

    def next_has(hz, intervals):
        windows.extend(messages.get(timeout=PATIENCE_S).windows)
        if len(windows) < 2 or windows[-1].sequence - windows[-2].sequence != intervals:
            return None
        (status,) = (status for status in windows[-1].sources if status.name == "python")
        at_rate = status.expected == round(hz * status.duration_ns / SECOND)
        return status if at_rate and status.state == SOURCE_STATE_OK else None

    node.attach(AttachRequest(pids=[job.pid]), "test")
    try:
        assert "a lower rate" in wait_until(lambda: next_has(20, 3), "a steady window").reason
        wait_until(lambda: node.use_full_rate("") or next_has(50, 1), "the full rate")
    finally:
        node.stop()
    assert all(end_unix_ns(before) == after.start_unix_ns for before, after in pairwise(windows))
    job.finish()
