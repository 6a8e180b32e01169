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


class _Key(NamedTuple):
    name: str
    activity: str
    operator: str | None
    phase: str
    frame: SourceLine | None


class _Sampled(NamedTuple):
    rows: list[BreakdownRow]
    samples: int


def compare_breakdowns(steps: StepPair) -> list[BreakdownDiff]:
    """For an average trainer. Each side's rows sum to its step time."""
    before, after = _while_stepping(steps.before), _while_stepping(steps.after)
    if not all(side.rows and side.samples > 0 for side in (before, after)):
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


def _while_stepping(steps: StepTime) -> _Sampled:
    """Starting up, winding down and our own tracing are no part of the steps that are compared."""
    stepping = [(window, count) for window, count in steps.by_window if count]
    if not stepping:
        return _Sampled([], 0)
    (first, count), (last, _) = stepping[0], stepping[-1]
    since_ns = min(first.start_unix_ns, end_unix_ns(first) - count.durations.total_ns)
    trainers = set(map(process_key, steps.side.trainers))
    totals = merge(
        window
        for window in steps.side.profile.history
        if process_key(window) in trainers and since_ns <= middle_unix_ns(window) <= end_unix_ns(last)
    )
    rows = [row for total in totals for row in breakdown_rows(total, breakdown_of(total))]
    stacks = sum(row.samples for total in totals for row in total.python.stacks if row.training)
    samples = stacks or sum(row.samples for total in totals for row in total.native.operators)
    return _Sampled([row for row in rows if row.activity != activities.PROFILER and row.wall_ms > 0], samples)


def _times(sampled: _Sampled, steps: StepTime, edited: Collection[tuple[str, str]]) -> RowTimes:
    shares: dict[Hashable, float] = defaultdict(float)
    all_ms = sum(row.wall_ms for row in sampled.rows)
    for row in sampled.rows:
        line = SourceLine.of(row.frame) if row.frame else None
        if line and line[:2] in edited:
            line = line._replace(line=0)
        phase = "other" if row.activity == activities.CORE else row.phase
        key = _Key(activity_text(row), row.activity, row.operator, phase, line)
        shares[key] += row.wall_ms / all_ms
    step_ms, variance = steps.estimate
    rows = {
        key: Estimate(share * step_ms, share * abs(1 - share) / sampled.samples * step_ms**2)
        for key, share in shares.items()
    }
    return RowTimes(rows, 1, math.sqrt(variance) / step_ms, step_ms / sampled.samples)
