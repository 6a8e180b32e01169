"""Whether B is slower than the limit allows: it is, it is not, or the recordings cannot tell."""

import math
from typing import NamedTuple

from opprofd.analysis.diff.interval import Ratio
from opprofd.analysis.diff.model import Regression, RowDiff, TableDiff
from opprofd.analysis.diff.steps import StepPair
from opprofd.common.units import SECOND, format_ms, ms

SMALLEST_IMPACT = 0.02
"""A row cannot fail a run unless its growth is this share of its table's time."""

_ENOUGH_STEPS = 10
_STOPPED = 0.25
"""Of the time in steps. Less may be no more than the job's shutdown."""
# A recording that only just suffices on average would fall short every other time.
_SPARE = 2


class Doubt(NamedTuple):
    reason: str
    record_ms: float | None = None


def regressions(
    step: RowDiff | None, ratio: Ratio | None, sections: list[TableDiff], limit: float
) -> list[Regression]:
    if step and step.outcome == "faster":  # work that moved from one row to another is then no harm
        return []
    found = [Regression("step", "step", step)] if step and ratio and ratio.low > limit else []
    # A new row is often an old one under another name, so it counts only if the steps bear it out.
    new_rows_count = step is None or bool(found)
    # A run that is slower by chance has every row slower.
    row_limit = (1 + limit) * math.exp(ratio.between_runs if ratio else 0) - 1
    for section in sections:
        for row in section.rows:
            is_over = row.outcome == "slower" and row.delta_ms - row.error_ms > row_limit * (
                row.before_ms or 0
            )
            is_large = row.impact >= (SMALLEST_IMPACT if row.before_ms else max(limit, SMALLEST_IMPACT))
            if is_over and is_large and (row.before_ms or new_rows_count):
                found.append(Regression(f"{section.method} {section.name}", section.per, row))
    return found


def hang(step_ms: float) -> Regression:
    """B has no step time to compare, because it makes no steps."""
    return Regression("progress", "step", RowDiff("B hangs", step_ms, None, 0, None, 0, "slower", 1))


def doubt(steps: StepPair, ratio: Ratio | None, limit: float) -> Doubt | None:
    """Why a run that did not fail cannot be passed."""
    sides = steps.before, steps.after
    if ratio is None:
        record_ms = _ENOUGH_STEPS * max(side.mean_ms for side in sides)
        return _record("one step cannot show how steps vary", record_ms + _uncounted_ms(steps))
    if ratio.high <= limit:
        was_ms, now_ms = (side.stopped_ms for side in sides)
        if now_ms - was_ms > max(limit, _STOPPED) * ms(steps.after.count.durations.total_ns):
            overdue = format_ms(now_ms)
            return Doubt(
                f"B finished no step for {overdue}. Record it until it steps again, or use --until-b"
            )
        return None
    reason = f"the step time changed by {ratio.low:+.1%} to {ratio.high:+.1%}"
    gap = abs(math.log1p(limit) - ratio.log)
    # Near the limit, all that helps is to make the error small beside that between runs.
    wanted = max(math.sqrt(max(gap**2 - ratio.between_runs**2, 0)), ratio.between_runs / 2, limit / 10)
    if not 0 < wanted < ratio.within_runs:
        apart = f"runs of one job can differ by {math.expm1(ratio.between_runs):.0%}"
        why = apart if ratio.between_runs else "that is very near the limit"
        return Doubt(f"{reason}. Recording for longer will hardly help, since {why}")
    counted_ms = max(ms(side.count.durations.total_ns) for side in sides)
    return _record(reason, _SPARE * counted_ms * (ratio.within_runs / wanted) ** 2 + _uncounted_ms(steps))


def _uncounted_ms(steps: StepPair) -> float:
    """Such as the time to start up, or to find the loop."""
    return max(ms(max(side.total.duration_ns - side.count.durations.total_ns, 0)) for side in steps[:2])


def _record(reason: str, record_ms: float) -> Doubt:
    record_ms = math.ceil(record_ms / ms(SECOND)) * ms(SECOND)
    return Doubt(f"{reason}. Record each for about {format_ms(record_ms)}", record_ms)
