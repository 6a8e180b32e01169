"""Two breakdowns of the step, row against row, in milliseconds a step."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable
from typing import NamedTuple

from msgspec.structs import asdict

from opprofd.analysis.breakdown import activities, breakdown_of
from opprofd.analysis.breakdown.wording import activity_text
from opprofd.analysis.diff.edits import lines_by_function, shift_of
from opprofd.analysis.diff.measures import Estimate, RowTimes
from opprofd.analysis.diff.model import BreakdownDiff
from opprofd.analysis.diff.rows import SourceLine
from opprofd.analysis.diff.steps import StepPair, StepTime
from opprofd.analysis.diff.tables import compare_row, per_unit
from opprofd.analysis.report.breakdown import BreakdownRow, breakdown_rows
from opprofd.analysis.window import end_unix_ns, middle_unix_ns, process_key
from opprofd.analysis.window.merge import merge
from opprofd.common.units import format_share, ms, ratio

_CROWDED = 0.1


class _Key(NamedTuple):
    name: str
    activity: str
    operator: str | None
    phase: str
    frame: SourceLine | None


class _Sampled(NamedTuple):
    rows: list[BreakdownRow]
    stack_share: float = 0
    """The share of the time that one sample of the stacks stands for."""
    native_share: float = 0


def compare_breakdowns(steps: StepPair) -> list[BreakdownDiff]:
    """For an average trainer. Each side's rows sum to its step time."""
    before, after = _while_stepping(steps.before), _while_stepping(steps.after)
    if not all(side.rows and side.stack_share > 0 for side in (before, after)):
        return []
    was, now = lines_by_function(before.rows), lines_by_function(after.rows)
    edited = {function for function in was.keys() & now.keys() if shift_of(was[function], now[function])}
    a, b = _times(before, steps.before, edited), _times(after, steps.after, edited)
    whole_ms = max(steps.before.mean_ms, steps.after.mean_ms)
    rows = []
    for key in dict.fromkeys([*a.rows, *b.rows]):
        assert isinstance(key, _Key)
        change = asdict(compare_row(key.name, *per_unit(key, a, b), whole_ms))
        change["frame"] = key.frame
        rows.append(BreakdownDiff(**change, activity=key.activity, operator=key.operator, phase=key.phase))
    return sorted(rows, key=lambda row: (-abs(row.delta_ms), row.name, row.phase))


def contention_note(rows: list[BreakdownDiff], steps: StepPair) -> str:
    waits = [row for row in rows if row.activity == activities.CORE]
    before = sum(row.before_ms or 0 for row in waits) / steps.before.mean_ms
    after = sum(row.after_ms or 0 for row in waits) / steps.after.mean_ms
    if max(before, after) < _CROWDED:
        return ""
    return (
        f"A waited for a core {format_share(before)} of the time and B {format_share(after)},"
        " so other load on the machine may have changed the step time"
    )


def _while_stepping(steps: StepTime) -> _Sampled:
    """Starting up, winding down and our own tracing are no part of the steps that are compared."""
    stepping = [(window, count) for window, count in steps.by_window if count]
    if not stepping:
        return _Sampled([])
    (first, count), (last, _) = stepping[0], stepping[-1]
    since_ns = min(first.start_unix_ns, end_unix_ns(first) - count.durations.total_ns)
    trainers = set(map(process_key, steps.side.trainers))
    totals = merge(
        window
        for window in steps.side.profile.history
        if process_key(window) in trainers and since_ns <= middle_unix_ns(window) <= end_unix_ns(last)
    )
    rows = [row for total in totals for row in breakdown_rows(total, breakdown_of(total))]
    rows = [row for row in rows if row.activity != activities.PROFILER and row.wall_ms > 0]
    stacks = sum(row.samples for total in totals for row in total.python.stacks if row.training)
    native = [row for total in totals for row in total.native.operators]
    period_ms = ratio(ms(sum(row.self_ns for row in native)), sum(row.samples for row in native))
    native_share = max(ratio(period_ms, sum(row.wall_ms for row in rows)), 0)
    stack_share = 1 / stacks if stacks > 0 else native_share
    return _Sampled(rows, stack_share, native_share or stack_share)


def _times(sampled: _Sampled, steps: StepTime, edited: Collection[tuple[str, str]]) -> RowTimes:
    shares: dict[_Key, float] = defaultdict(float)
    all_ms = sum(row.wall_ms for row in sampled.rows)
    for row in sampled.rows:
        line = SourceLine.of(row.frame) if row.frame else None
        if line and line[:2] in edited:
            line = line._replace(line=0)
        phase = "other" if row.activity == activities.CORE else row.phase
        key = _Key(activity_text(row), row.activity, row.operator, phase, line)
        shares[key] += row.wall_ms / all_ms
    step_ms, variance = steps.estimate

    def estimate(key: _Key, share: float) -> Estimate:
        """The kernel counts the wait for a core, and native samples say what the running time was made of."""
        sample = sampled.native_share if key.activity in activities.WORK else sampled.stack_share
        sample *= key.activity != activities.CORE
        return Estimate(share * step_ms, share * abs(1 - share) * sample * step_ms**2)

    rows: dict[Hashable, Estimate] = {key: estimate(key, share) for key, share in shares.items()}
    return RowTimes(rows, 1, math.sqrt(variance) / step_ms, step_ms * sampled.native_share)
