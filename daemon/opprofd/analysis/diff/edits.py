"""Telling from the samples whether an edit moved a function's lines. The source itself is not recorded."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping

from opprofd.analysis.diff.rows import SourceLine
from opprofd.analysis.report.breakdown import BreakdownRow

Lines = Mapping[tuple[Hashable, int], float]
"""The share of the time that each kind of work takes at each line of one function."""

_MOST_COMPARED = 200
# What counts is that a line does some work in both, since its time may have changed with no edit.
_SURELY_SAMPLED = 0.01
_CLEARLY_BETTER = 1.5


def lines_by_function(rows: Iterable[BreakdownRow]) -> dict[tuple[str, str], Lines]:
    functions: dict[tuple[str, str], dict[tuple[Hashable, int], float]] = {}
    for row in rows:
        if row.frame:
            function, file, line = SourceLine.of(row.frame)
            lines = functions.setdefault((function, file), defaultdict(float))
            lines[(row.activity, row.operator, row.phase), line] += row.share
    return dict(functions)


def shift_of(before: Lines, after: Lines) -> int:
    """The number of lines by which the same work is best found again. It is 0 unless another is far better."""
    was, now = (sorted(side.items(), key=lambda item: -item[1])[:_MOST_COMPARED] for side in (before, after))
    found: dict[int, float] = defaultdict(float, {0: 0.0})
    for (work, line), share in was:
        for (other_work, other_line), other_share in now:
            if work == other_work:
                found[other_line - line] += min(share, other_share, _SURELY_SAMPLED)
    found[0] *= _CLEARLY_BETTER
    return max(found, key=lambda shift: (found[shift], -abs(shift)))
