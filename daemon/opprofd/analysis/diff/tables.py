"""Matching up the rows of two tables, and telling their changes from noise."""

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

from opprofd.analysis.diff.measures import Estimate, RowTimes
from opprofd.analysis.diff.model import Basis, RowDiff, TableDiff
from opprofd.analysis.diff.rows import SourceLine
from opprofd.common.units import ratio

NOISE_ERRORS = 4.0
"""Standard errors. So many, because hundreds of rows are tested at once."""


def compare_table(name: str, a: RowTimes, b: RowTimes, sampled_per: Basis) -> TableDiff:
    per: Basis = sampled_per if a.calls is None else "step" if a.units and b.units else "call"
    keys = list(dict.fromkeys([*a.rows, *b.rows]))
    totals = [sum(figure.ms for figure in costs.rows.values()) for costs in (a, b)]
    if per == "call":
        rows = [_per_call(key, a, b, max(totals)) for key in keys]
    else:
        whole_ms = max(totals[0] / a.units, totals[1] / b.units)
        rows = [compare_row(key, *per_unit(key, a, b), whole_ms) for key in keys]
    rows.sort(key=lambda row: (-row.impact, row.name, row.shapes or ""))
    return TableDiff(name, "sampled" if a.calls is None else "traced", per, rows)


def per_unit(key: Hashable, a: RowTimes, b: RowTimes) -> tuple[Estimate, Estimate]:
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
    figures = per_unit(key, replace(a, units=calls_a or 1), replace(b, units=calls_b or 1))
    row = compare_row(key, *figures, total_ms / (calls_b or calls_a or 1))
    row.before_ms, row.after_ms = row.before_ms if calls_a else None, row.after_ms if calls_b else None
    return row


def compare_row(key: Hashable, before: Estimate, after: Estimate, whole_ms: float) -> RowDiff:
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


def by_function(lines: RowTimes) -> RowTimes:
    rows: dict[Hashable, Estimate] = defaultdict(lambda: Estimate(0.0, 0.0))
    for line, figure in lines.rows.items():
        assert isinstance(line, SourceLine)
        key = line._replace(line=0)
        rows[key] = Estimate(rows[key].ms + figure.ms, rows[key].variance + figure.variance)
    return replace(lines, rows=dict(rows))
