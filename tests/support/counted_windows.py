"""Made-up windows whose steps were counted from outside."""

from itertools import accumulate

from opprofd.analysis.window import add_duration
from opprofd.analysis.window.stacks import Frame, StackInterner, decode_stacks
from opprofd.common.units import MS
from tests.support.made_windows import INTERVAL_NS, sampled

OPTIMIZER = "optimizer step"


def add_steps(window, steps_ms, unit=OPTIMIZER, line=13, inner=False):
    """`unit` may also be `agent` or `passes`, for the other sources."""
    if unit == "agent":
        for step_ms in steps_ms:
            add_duration(window.steps.counted, round(step_ms * MS))
        return window
    if unit == "passes":
        times = window.steps.backward_passes
    else:
        stacks = decode_stacks(window.stack_table)
        window.ClearField("stack_table")
        index = StackInterner(window.stack_table).index
        assert [index(stack) for stack in stacks] == list(range(len(stacks)))
        stack = index((Frame("forward", "/w/train.py", line),))
        times = window.steps.loops.add(unit=unit, inner=inner, stack=stack).times
    times.observed_ns = window.duration_ns
    for step_ms, end_ms in zip(steps_ms, accumulate(steps_ms), strict=True):
        add_duration(times.durations, round(step_ms * MS))
        end_unix_ns = window.start_unix_ns + round(end_ms * MS)
        times.run_series.add(end_unix_ns=end_unix_ns, duration_ns=round(step_ms * MS), steps=1)
    return window


def counted(steps_ms, unit=OPTIMIZER, line=13, start=1, **options):
    """The windows of a sampled trainer that makes these steps."""
    by_window = {}
    for step_ms, end_ms in zip(steps_ms, accumulate(steps_ms), strict=True):
        by_window.setdefault(int((end_ms * MS - 1) // INTERVAL_NS), []).append(step_ms)
    windows = [sampled(start + index, None, **options) for index in range(max(by_window) + 1)]
    return [add_steps(window, by_window.get(index, []), unit, line) for index, window in enumerate(windows)]
