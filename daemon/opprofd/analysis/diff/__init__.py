"""What changed from one profile to another, and whether that is more than noise."""

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from typing import Literal

from msgspec import Struct

from opprofd.analysis.diff.measures import DiffSide, Estimate, RowTimes, StepTime
from opprofd.analysis.diff.rows import SAMPLED_TABLES, TRACED_TABLES, SourceLine
from opprofd.analysis.profile import Profile
from opprofd.common.errors import OpprofdError
from opprofd.common.units import ratio

SCHEMA = 1
NOISE_ERRORS = 4.0
"""Standard errors. So many, because hundreds of rows are tested at once."""
SMALLEST_IMPACT = 0.02
"""A row cannot fail a run unless its growth is this share of its table's time."""

Outcome = Literal["slower", "faster", "same"]
Basis = Literal["step", "second", "call"]


class RowDiff(Struct):
    name: str
    before_ms: float | None
    """None only where times are per call, and there was no call."""
    after_ms: float | None
    delta_ms: float
    change: float | None
    """Relative to before. None for a row that is new."""
    error_ms: float
    """The standard error of delta_ms."""
    outcome: Outcome
    impact: float
    """The delta as a share of the table's time, on whichever side that is larger."""
    shapes: str | None = None
    frame: SourceLine | None = None


class TableDiff(Struct):
    name: str
    method: Literal["sampled", "traced"]
    per: Basis
    rows: list[RowDiff]
    """The largest growth first."""


class Regression(Struct):
    section: str
    per: Basis
    row: RowDiff


class ComparedRun(Struct):
    name: str
    start: str | None
    duration_ms: float
    steps: int | None
    step_method: str | None


class Diff(Struct):
    schema: int
    before: ComparedRun
    after: ComparedRun
    step: RowDiff | None
    sections: list[TableDiff]
    notes: list[str]
    fail_above: float | None
    failed: bool
    judged: bool
    """False if a job that is slower throughout would not have shown: all times are per second."""
    regressions: list[Regression]


def compare(before: Profile, after: Profile, fail_above: float | None = None) -> Diff:
    a, b = DiffSide(before), DiffSide(after)
    # Tracing slows a step, so traced steps are only ever compared with traced ones.
    step_times = _both(a.step_time(traced=False), b.step_time(traced=False))
    shown = step_times or _both(a.step_time(traced=True), b.step_time(traced=True))
    step = (
        _change("step time", shown[0].step, shown[1].step, max(p.step.ms for p in shown)) if shown else None
    )
    steps_a, steps_b = shown or (None, None)
    sampled = {name: (a.sampled(of, steps_a), b.sampled(of, steps_b)) for name, of in SAMPLED_TABLES.items()}
    traced = {name: (a.traced(timings), b.traced(timings)) for name, timings in TRACED_TABLES.items()}
    sections, notes = [], _notes(shown)
    per: Basis = "step" if shown else "second"
    for method, tables in (("sampled", sampled), ("traced", traced)):
        for name, (first, second) in tables.items():
            if first and second:
                sections.append(_section(name, first, second, per))
            elif name == "operators" and (first or second):
                notes.append(
                    f"only {'A' if first else 'B'} has {method} operators, so those are not compared"
                )
    if not sections and step is None:
        raise OpprofdError(
            "the two have nothing that can be compared",
            "record both in the same way: sampled figures are never compared with traced ones",
        )
    checked = [section for section in sections if section.name in ("operators", "kernels")]
    lines = sampled["lines"]
    if lines[0] and lines[1]:  # by function, since an edit above a line moves it
        checked.append(_section("functions", _by_function(lines[0]), _by_function(lines[1]), per))
    regressions = [] if fail_above is None else _regressions(step, checked, fail_above)
    runs = _run(a, steps_a), _run(b, steps_b)
    judged = step is not None or any(section.per != "second" for section in sections)
    return Diff(SCHEMA, *runs, step, sections, notes, fail_above, bool(regressions), judged, regressions)


def _both(a: StepTime | None, b: StepTime | None) -> tuple[StepTime, StepTime] | None:
    return (a, b) if a and b else None


def _run(side: DiffSide, steps: StepTime | None) -> ComparedRun:
    known = (steps.count, steps.method) if steps else (None, None)
    return ComparedRun(side.profile.name, side.report.start, side.report.duration_ms, *known)


def _notes(step_times: tuple[StepTime, StepTime] | None) -> list[str]:
    if step_times is None:
        return [
            "the steps of both are not known, so this cannot tell whether the job got slower: a sampled row also"
            " grows when others shrink. Record both with --trace to compare per step"
        ]
    if step_times[0].method != step_times[1].method:
        return ["steps were counted in one and estimated in the other, so small changes may not be real"]
    return []


def _section(name: str, a: RowTimes, b: RowTimes, sampled_per: Basis) -> TableDiff:
    per: Basis = sampled_per if a.calls is None else "step" if a.units and b.units else "call"
    keys = list(dict.fromkeys([*a.rows, *b.rows]))
    totals = [sum(figure.ms for figure in costs.rows.values()) for costs in (a, b)]
    if per == "call":
        rows = [_per_call(key, a, b, max(totals)) for key in keys]
    else:
        whole_ms = max(totals[0] / a.units, totals[1] / b.units)
        rows = [_change(key, *_per_unit(key, a, b), whole_ms) for key in keys]
    rows.sort(key=lambda row: (-row.impact, row.name, row.shapes or ""))
    return TableDiff(name, "sampled" if a.calls is None else "traced", per, rows)


def _per_unit(key: Hashable, a: RowTimes, b: RowTimes) -> tuple[Estimate, Estimate]:
    def figure(costs: RowTimes) -> Estimate:
        time_ms, variance = costs.rows.get(key, Estimate(0.0, 0.0))
        # One sample more or less: a row that few samples met, or none, is not known to be that small.
        variance += costs.sample_ms**2 + (time_ms * costs.relative_error) ** 2
        return Estimate(time_ms / costs.units, variance / costs.units**2)

    def as_if_unchanged(costs: RowTimes, own: Estimate, other: Estimate) -> Estimate:
        """A short run that happened to miss a row would otherwise seem very sure of its small figure."""
        return own._replace(
            variance=own.variance + max(other.ms - own.ms, 0) * costs.sample_ms / costs.units / 2
        )

    before, after = figure(a), figure(b)
    return as_if_unchanged(a, before, after), as_if_unchanged(b, after, before)


def _per_call(key: Hashable, a: RowTimes, b: RowTimes, total_ms: float) -> RowDiff:
    calls_a, calls_b = (max((costs.calls or {}).get(key, 0), 0) for costs in (a, b))
    figures = _per_unit(key, replace(a, units=calls_a or 1), replace(b, units=calls_b or 1))
    row = _change(key, *figures, total_ms / (calls_b or calls_a or 1))
    row.before_ms, row.after_ms = row.before_ms if calls_a else None, row.after_ms if calls_b else None
    return row


def _change(key: Hashable, before: Estimate, after: Estimate, whole_ms: float) -> RowDiff:
    delta_ms, error_ms = after.ms - before.ms, math.sqrt(max(before.variance + after.variance, 0))
    is_noise = abs(delta_ms) <= NOISE_ERRORS * error_ms
    row = RowDiff(
        name=str(key),
        before_ms=before.ms,
        after_ms=after.ms,
        delta_ms=delta_ms,
        change=delta_ms / before.ms if before.ms else None,
        error_ms=error_ms,
        outcome="same" if is_noise else "slower" if delta_ms > 0 else "faster",
        impact=ratio(delta_ms, whole_ms),
    )
    if isinstance(key, SourceLine):
        row.name, row.frame = f"{key.function} {key.file}{f':{key.line}' if key.line else ''}", key
    elif isinstance(key, tuple):
        row.name, row.shapes = key
    return row


def _by_function(lines: RowTimes) -> RowTimes:
    rows: dict[Hashable, Estimate] = defaultdict(lambda: Estimate(0.0, 0.0))
    for line, figure in lines.rows.items():
        assert isinstance(line, SourceLine)
        key = line._replace(line=0)
        rows[key] = Estimate(rows[key].ms + figure.ms, rows[key].variance + figure.variance)
    return replace(lines, rows=dict(rows))


def _regressions(step: RowDiff | None, sections: list[TableDiff], limit: float) -> list[Regression]:
    def is_over(row: RowDiff) -> bool:
        return row.outcome == "slower" and row.delta_ms - row.error_ms > limit * (row.before_ms or 0)

    if step and step.outcome == "faster":  # work that moved from one row to another is then no harm
        return []
    found = [Regression("step", "step", step)] if step and is_over(step) else []
    # A new row is often an old one under another name, so it counts only if the steps bear it out.
    new_rows_count = step is None or bool(found)
    for section in sections:
        for row in section.rows:
            is_large = row.impact >= (SMALLEST_IMPACT if row.before_ms else max(limit, SMALLEST_IMPACT))
            if is_over(row) and is_large and (row.before_ms or new_rows_count):
                found.append(Regression(f"{section.method} {section.name}", section.per, row))
    return found
