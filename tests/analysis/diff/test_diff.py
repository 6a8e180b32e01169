"""What `diff` calls slower, and what it must leave alone."""

import random

import pytest

from opprofd.analysis.diff import compare
from opprofd.analysis.profile import InMemory, Profile
from opprofd.analysis.traces import Event, EventList, Header, Kind, Thread, summarize
from opprofd.analysis.window.stacks import Frame
from opprofd.common.errors import OpprofdError
from opprofd.common.units import MS
from tests.support.made_windows import OPERATORS, START_NS, sampled


def run(count=15, **options):
    return Profile([("", InMemory([sampled(n, **options) for n in range(1, count + 1)]))])


def trace(large_ms=10, width=512, steps=4, seed=0, accident_ms=0):
    """Each step has small and large calls of one operator, as real ones do."""
    chance, thread, events, now_ns = random.Random(seed), Thread(1), [], START_NS
    for step in range(steps or 1):
        began_ns = now_ns
        calls = [("aten::mm", "[[8,8]]", 0.1)] * 9 + [("aten::mm", f"[[8,{width}]]", large_ms)]
        for name, shapes, time_ms in [*calls, ("aten::add", "[[8]]", 5 + accident_ms * (step == 1))]:
            time_ns = round(time_ms * MS * chance.uniform(0.98, 1.02))
            stack = (Frame("forward", f"/checkout{seed}/train.py", 7 + (name == "aten::add")),)
            events.append(Event(Kind.OPERATOR, name, thread, now_ns + 1, time_ns, shapes=shapes, stack=stack))
            now_ns += time_ns + 2
        if steps:
            events.append(Event(Kind.STEP, "step", thread, began_ns, now_ns - began_ns))
    listed = EventList(Header("torch", pid=1), events)
    window = summarize(listed)
    return Profile([("", InMemory([window], [(window, listed)]))])


def rows(diff, name):
    return next(section.rows for section in diff.sections if section.name == name)


def blamed(diff):
    return [found.row.name for found in diff.regressions]


@pytest.mark.parametrize("step_ms", [100, None])
@pytest.mark.parametrize("counts", [(1, 1), (3, 3), (1, 20), (20, 1)])
def test_sampling_noise_never_fails_a_run(counts, step_ms):
    for seed in range(15):
        diff = compare(
            run(counts[0], step_ms=step_ms, seed=seed), run(counts[1], step_ms=step_ms, seed=-1 - seed), 0.01
        )
        assert diff.sections and not diff.failed, diff.regressions


def test_a_slower_operator_and_its_line_are_named_per_step():
    diff = compare(run(), run(30, step_ms=125, weights=OPERATORS | {"aten::add": 50}), 0.1)
    assert diff.step.change == pytest.approx(0.25, abs=0.01)
    operator, line = rows(diff, "operators")[0], rows(diff, "lines")[0]
    assert (operator.name, operator.outcome, line.frame.line) == ("aten::add", "slower", 21)
    assert (operator.before_ms, operator.after_ms) == pytest.approx((25, 50), rel=0.1)
    assert blamed(diff)[:2] == ["step time", "aten::add"] and "aten::mm" not in blamed(diff)


def test_the_limit_is_respected():
    assert [compare(run(), run(step_ms=125), limit).failed for limit in (None, 0.2, 0.4)] == [
        False,
        True,
        False,
    ]


def test_a_tiny_row_that_doubles_does_not_fail_a_run():
    diff = compare(run(150), run(150, step_ms=101, weights=OPERATORS | {"aten::tiny": 2}), 0.1)
    assert next(row for row in rows(diff, "operators") if row.name == "aten::tiny").outcome == "slower"
    assert not diff.failed


def test_one_burst_does_not_fail_a_run():
    windows = [sampled(n, weights=OPERATORS | {"(garbage collection)": 300 * (n == 5)}) for n in range(1, 16)]
    assert not compare(
        run(weights=OPERATORS | {"(garbage collection)": 0.2}), Profile([("", InMemory(windows))]), 0.1
    ).failed


def test_a_renamed_operator_or_a_faster_job_does_not_fail():
    renamed = {name.replace("mm", "addmm"): weight for name, weight in OPERATORS.items()}
    assert not compare(run(), run(weights=renamed), 0.1).failed
    assert not compare(
        run(), run(step_ms=70, weights=OPERATORS | {"aten::mm": 15, "aten::add": 40}), 0.1
    ).failed


def test_without_steps_it_compares_per_second_and_says_so():
    diff = compare(run(step_ms=None), run(step_ms=None, weights=OPERATORS | {"aten::add": 75}), 0.1)
    assert diff.step is None and diff.sections[0].per == "second" and "--trace" in diff.notes[0]
    assert blamed(diff) == ["aten::add"]
    assert not diff.judged and compare(run(), run()).judged and compare(trace(steps=0), trace(steps=0)).judged


@pytest.mark.parametrize(("steps", "per"), [(4, "step"), (1, "step"), (0, "call")])
def test_traces_give_the_operator_the_shape_and_the_line(steps, per):
    diff = compare(trace(steps=steps), trace(80, 4096, steps, seed=1), 0.1)
    assert {section.per for section in diff.sections} == {per}
    assert [rows(diff, name)[0].name for name in ("operators", "lines")] == ["aten::mm", "forward train.py:7"]
    shape = rows(diff, "shapes")[0]
    assert (shape.shapes, shape.change, shape.outcome) == ("[8,4096]", None, "slower")
    assert diff.failed and not compare(trace(steps=steps), trace(steps=steps, seed=1), 0.1).failed


def test_a_modest_traced_slowdown_is_seen_and_one_slow_call_is_not():
    assert "aten::mm" in blamed(compare(trace(), trace(13, seed=1), 0.1))
    assert not compare(trace(), trace(seed=1, accident_ms=40), 0.1).failed


def test_sampled_figures_are_never_compared_with_traced_ones():
    with pytest.raises(OpprofdError, match="nothing that can be compared"):
        compare(run(), trace())
