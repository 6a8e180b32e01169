from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from opprofd.daemon.attachment.budget import TRAINER_RATES, WORKER_RATES, Budget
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
            budget.spent(name, cores * rate.scale, is_trainer=is_trainer, rate=rate)
    return sum(cores * budget.rate(is_trainer).scale for is_trainer, cores in full_costs)


@given(st.lists(st.tuples(st.booleans(), st.floats(0.001, 0.2)), min_size=1, max_size=40), st.floats(0.2, 1))
def test_the_total_fits_and_workers_yield_first(full_costs, cores):
    budget = Budget(cores)
    assert converge(budget, full_costs) <= cores * 1.0001
    assert budget.rate(False).scale <= budget.rate(True).scale


def test_a_cheap_job_keeps_its_rates_and_a_costly_one_gets_them_back_when_it_ends():
    budget = Budget()
    converge(budget, [(True, 0.03), (False, 0.02)])
    assert (budget.rate(True), budget.rate(False)) == (TRAINER_RATES[0], WORKER_RATES[0])
    budget.spent("crowd", 0.9, is_trainer=True, rate=TRAINER_RATES[0])
    assert budget.rate(True).plan.python_hz < 10
    budget.forget("crowd")
    assert budget.rate(True) == TRAINER_RATES[0]


def expecting(trainers, workers):
    budget = Budget()
    for name in range(trainers + workers):
        budget.expect(name, is_trainer=name < trainers)
    return budget


def test_a_usual_job_starts_at_the_full_pace():
    budget = expecting(trainers=1, workers=8)
    assert (budget.rate(True), budget.rate(False)) == (TRAINER_RATES[0], WORKER_RATES[0])


def test_a_crowd_starts_slowly_and_speeds_up_if_it_proves_cheap():
    budget = expecting(trainers=8, workers=32)
    assert budget.rate(False).scale <= 0.1 and budget.rate(True).plan.python_hz >= 20
    for name in range(40):
        rate = budget.rate(name < 8)
        budget.spent(name, 0.005 * rate.scale, is_trainer=name < 8, rate=rate)
    assert (budget.rate(True), budget.rate(False)) == (TRAINER_RATES[0], WORKER_RATES[0])


def test_the_native_sampling_of_brief_workers_draws_on_the_reserve_too(start_job):
    job = start_job("numpy_loop.py")
    budget = Budget()

    def native_status():
        target = Target(job.pid)
        target.process.role = ROLE_WORKER
        recorder = Recorder(target, [NativeSource(target)], budget, None)
        recorder.start()
        return recorder.cut(Window(last=True), go_on=False).result().sources[0]

    with mock.patch.object(budget, "spent_on_brief_worker") as spent:
        sampled = native_status()
    assert sampled.method and spent.call_args.args[0] == sampled.cost_cpu_ns / 1e9 > 0
    budget.spent_on_brief_worker(60)
    assert "CPU budget" in native_status().reason
    job.finish()


def test_once_brief_workers_have_used_the_reserve_a_new_one_goes_without_stacks(start_job):
    job = start_job("numpy_loop.py")
    budget = Budget()

    def python_status(role, rate_hz=None):
        target = Target(job.pid)
        target.process.role = role
        recorder = Recorder(target, [PythonSource(target)], budget, rate_hz)
        recorder.start()
        return recorder.cut(Window(last=True), go_on=False).result().sources[0]

    assert python_status(ROLE_WORKER).method == "py-spy"
    budget.spent_on_brief_worker(60)
    left_out = python_status(ROLE_WORKER)
    assert left_out.state == SOURCE_STATE_OFF and "CPU budget" in left_out.reason
    assert python_status(ROLE_TRAINER).method == python_status(ROLE_WORKER, rate_hz=50).method == "py-spy"
    job.finish()
