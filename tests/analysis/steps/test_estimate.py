import pytest
from hypothesis import given
from hypothesis import strategies as st

from opprofd.analysis.steps.pass_rhythm import gaps_in_steps
from opprofd.analysis.steps.rhythm import cycles_of, longest_period, period
from opprofd.analysis.steps.summary import step_summary
from opprofd.analysis.window.merge import merge
from opprofd.protos.v1.native_pb2 import BackwardPass
from tests.support.scripted_loops import (
    backward,
    forward,
    healthy,
    loading,
    optimizer,
    plain,
    sample,
    saving,
    steps,
    waiting_for_workers,
)


def estimate_ms(script, seconds, seed=0, perf=False):
    summary = step_summary(merge(sample(script, seconds, seed=seed, perf=perf)))
    assert summary is None or summary.method == "estimated"
    return summary and summary.mean_ms


@pytest.mark.parametrize(
    ("step_ms", "seconds"), [(100, 60), (200, 12), (1000, 12), (4000, 12), (40_000, 200)]
)
@pytest.mark.parametrize("seed", range(5))
def test_it_is_within_a_tenth(step_ms, seconds, seed):
    assert estimate_ms(healthy(step_ms), seconds, seed) == pytest.approx(step_ms, rel=0.1)


SHAPES_OF_400_MS = {
    "mostly loading": [loading(320), *healthy(80)],
    "two backward passes": [forward(60), backward(90), forward(80, 13), backward(170, 14)],
    "layers in an inline loop": [forward(30, 5), forward(30, 6)] * 3 + [backward(200), optimizer(20)],
    "no framework": [plain(100, "matmul", line=1), plain(200, "matmul", line=2), plain(100, "add", line=3)],
    "evaluations": [*steps(healthy(400), 6), forward(4000, 30)],
    "checkpoints": [*steps(healthy(400), 2), saving(1500)],
}


@pytest.mark.parametrize("shape", SHAPES_OF_400_MS)
@pytest.mark.parametrize("perf", [False, True])
def test_loops_of_other_shapes(shape, perf):
    assert estimate_ms(SHAPES_OF_400_MS[shape], 30, perf=perf) == pytest.approx(400, rel=0.1)


SHAPES_OF_120_MS = {
    "nearly all asleep": [*healthy(7), plain(113)],
    "nearly all loading": [loading(108), *healthy(12)],
    "uneven": [piece for ms in (60, 170, 90, 200, 80) for piece in healthy(ms)],
    "evaluations": [*steps(healthy(120), 3), forward(2000, 30)],
}


@pytest.mark.parametrize("shape", SHAPES_OF_120_MS)
@pytest.mark.parametrize("seed", range(5))
def test_the_times_of_backward_passes_settle_short_steps(shape, seed):
    assert estimate_ms(SHAPES_OF_120_MS[shape], 12, seed, perf=True) == pytest.approx(120, rel=0.04)


UNRESOLVABLE = {
    "steps that nearly keep time with perf": healthy(11),
    "short steps that mostly sleep": [*healthy(0.7), plain(10)],
    "short steps": healthy(10),
    "short steps with pauses": [*steps(healthy(10), 2), plain(400)],
    "one call": [plain(300, "matmul")],
    "batches in bursts": [waiting_for_workers(700), *healthy(20) * 4],
}


@pytest.mark.parametrize("shape", UNRESOLVABLE)
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("perf", [False, True])
def test_it_is_absent_rather_than_wrong(shape, seed, perf):
    assert estimate_ms(UNRESOLVABLE[shape], 30, seed, perf) is None


@pytest.mark.parametrize("seed", range(5))
def test_the_order_alone_does_not_time_a_step_that_is_nearly_all_one_call(seed):
    assert estimate_ms([*healthy(20), plain(400)], 12, seed) is None


@given(st.lists(st.tuples(*[st.integers(-(2**62), 2**62) | st.integers(0, 20)] * 3)), st.floats(0, 1))
def test_any_passes_give_gaps_of_whole_steps(rows, running):
    passes = [BackwardPass(start_ns=start, samples=n, period_ns=period) for start, n, period in rows]
    assert all(gap.steps >= 1 and gap.duration_ns > 0 for gap in gaps_in_steps(passes, running))


def test_a_torn_read_does_not_split_a_long_step():
    step = b"\0" * 40 + b"\1" * 30 + b"\0" + b"\1" * 29
    assert [cycle.length for cycle in cycles_of(step * 4)] == [100] * 3


@given(st.lists(st.tuples(st.booleans(), st.integers(1, 40))))
def test_any_series_gives_a_possible_period_or_none(runs):
    in_arc = b"".join(bytes([flag]) * length for flag, length in runs)
    length = period(cycles_of(in_arc), in_arc)
    assert length is None or 2 < length <= len(in_arc)
    assert (longest_period(in_arc) or 1) > 0
