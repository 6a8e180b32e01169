from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opprofd.daemon.attachment.budget import LEVELS, Budget, Rate
from opprofd.daemon.attachment.recorder import Recorder
from opprofd.daemon.sources.native import NativeSource
from opprofd.daemon.sources.python import PythonSource
from opprofd.daemon.targets.target import Target
from opprofd.protos.v1.common_pb2 import ROLE_TRAINER, ROLE_WORKER
from opprofd.protos.v1.inspect_pb2 import SOURCE_STATE_OFF
from opprofd.protos.v1.window_pb2 import Window


def converge(budget, full_costs):
    """Runs processes whose cost is proportional to their rate, and returns what they then take together."""
    for _ in range(5):
        for name, (is_trainer, cores) in enumerate(full_costs):
            rate = budget.rate(is_trainer)
            budget.spent(name, cores * rate.scale, 120, is_trainer=is_trainer, rate=rate)
    return sum(cores * budget.rate(is_trainer).scale for is_trainer, cores in full_costs)


@given(st.lists(st.tuples(st.booleans(), st.floats(0.001, 0.2)), min_size=1, max_size=40), st.floats(0.2, 1))
def test_the_total_fits_and_workers_yield_first(full_costs, cores):
    budget = Budget(cores)
    least = sum(cost for _, cost in full_costs) * LEVELS[-1].trainers.scale
    assert converge(budget, full_costs) <= max(cores, least) * 1.0001
    assert budget.rate(True) == Rate() or budget.rate(False) == LEVELS[-1].workers


def test_a_cheap_job_keeps_its_rates_and_a_costly_one_gets_them_back_when_it_ends():
    budget = Budget()
    converge(budget, [(True, 0.03), (False, 0.02)])
    assert (budget.rate(True), budget.rate(False)) == LEVELS[0]
    budget.spent("crowd", 0.9, 2, is_trainer=True, rate=Rate())
    assert budget.rate(True).plan.python_hz < 10
    budget.forget("crowd")
    assert budget.rate(True) == Rate()


def expecting(trainers, workers):
    budget = Budget()
    for name in range(trainers + workers):
        budget.expect(name, is_trainer=name < trainers)
    return budget


def test_a_usual_job_starts_at_the_full_pace():
    budget = expecting(trainers=1, workers=8)
    assert (budget.rate(True), budget.rate(False)) == LEVELS[0]


def test_a_crowd_starts_slowly_and_speeds_up_if_it_proves_cheap():
    budget = expecting(trainers=8, workers=32)
    assert budget.rate(False).scale < LEVELS[0].workers.scale and budget.rate(True) == Rate()
    for name in range(40):
        rate = budget.rate(name < 8)
        budget.spent(name, 0.005 * rate.scale, 120, is_trainer=name < 8, rate=rate)
    assert (budget.rate(True), budget.rate(False)) == LEVELS[0]


@pytest.mark.parametrize(("cores", "earliest_s", "latest_s"), [(0.13, 30, 60), (0.3, 6, 14), (1, 2, 4)])
def test_the_greater_the_excess_the_sooner_a_rate_is_lowered(cores, earliest_s, latest_s):
    budget, seconds = expecting(trainers=1, workers=0), 0
    while budget.rate(True) == Rate() and seconds <= latest_s:
        budget.spent(0, cores, 2, is_trainer=True, rate=Rate())
        seconds += 2
    assert earliest_s <= seconds <= latest_s


@pytest.mark.parametrize(("per_second", "all_sampled"), [(1, True), (50, False)])
def test_workers_that_come_and_go_fit_the_budget_and_leave_the_trainer_alone(per_second, all_sampled):
    now_s, start_s, sampled = 0, 0.03, 0
    budget = Budget(clock=lambda: now_s)
    for number in range(1000 * per_second):
        now_s = number / per_second
        budget.spent("trainer", 0.02, 2, is_trainer=True, rate=Rate())
        if not budget.rate(False).starts_late:
            budget.spent_on_start(start_s)
            sampled += 1
        assert budget.rate(True) == Rate()
    assert (sampled == 1000 * per_second) == all_sampled
    assert 0.025 < sampled * start_s / now_s < 0.09


@pytest.mark.parametrize("source", [PythonSource, NativeSource])
def test_once_starts_have_used_the_budget_a_new_worker_is_left_out_at_first(start_job, source):
    job = start_job("numpy_loop.py")
    budget = Budget()

    def status(role, rate_hz=None):
        target = Target(job.pid)
        target.process.role = role
        recorder = Recorder(target, [source(target)], budget, rate_hz)
        recorder.start()
        return recorder.cut(Window(last=True), go_on=False).result().sources[0]

    with mock.patch.object(budget, "spent_on_start") as spent:
        sampled = status(ROLE_WORKER)
    assert sampled.method and spent.call_args.args[0] == sampled.cost_cpu_ns / 1e9 > 0
    budget.spent_on_start(60)
    left_out = status(ROLE_WORKER)
    assert left_out.state == SOURCE_STATE_OFF and "CPU budget" in left_out.reason
    assert status(ROLE_TRAINER).method == status(ROLE_WORKER, rate_hz=50).method == sampled.method
    job.finish()
