"""The tables of a comparison."""

from collections.abc import Sequence
from dataclasses import replace

from opprofd.analysis.diff.model import Diff, RowDiff, TableDiff
from opprofd.analysis.views.fields import Field
from opprofd.analysis.views.layout import Layout
from opprofd.analysis.views.model import Table

_MOST_ROWS = 10
_FEWEST_ROWS = 4
_VISIBLE_IMPACT = 0.001


def relative_change(row: RowDiff) -> str:
    return "new" if row.change is None else "gone" if not row.after_ms else f"{row.change:+.0%}"


def _figures(per: str) -> tuple[Field, ...]:
    # In a second, a row also grows when the others shrink.
    words = {"same": "noise"} | ({"slower": "more", "faster": "less"} if per == "second" else {})
    return (
        Field("A", "time", "before_ms"),
        Field("B", "time", "after_ms"),
        Field("B - A", "time", "delta_ms"),
        Field("change", "id", relative_change),
        Field("is", "id", lambda row: words.get(row.outcome, row.outcome)),
    )


def _place(row: RowDiff) -> str | None:
    if not row.frame:
        return None
    return (
        f"{row.frame.file}:{row.frame.line}" if row.frame.line else f"{row.frame.function} {row.frame.file}"
    )


# Names come last, since those of kernels run to hundreds of characters.
_NAMES = (Field("name", "text", "name"), Field("shapes", "text", "shapes"))
_BREAKDOWN = (Field("name", "text", "name"), Field("line", "text", _place), Field("phase", "text", "phase"))
_MEMORY = (
    Field("A", "bytes", "before_bytes"),
    Field("B", "bytes", "after_bytes"),
    Field("B - A", "bytes", "delta_bytes"),
    Field("change", "id", lambda row: f"{row.change:+.0%}"),
    Field("name", "text", "name"),
)


def diff_tables(diff: Diff, layout: Layout) -> list[Table]:
    """The breakdown stands for the sampled operators and lines, which it joins."""
    tables = []
    if diff.breakdown:
        tables.append(
            _largest("Breakdown, per step", diff.breakdown, (*_figures("step"), *_BREAKDOWN), layout)
        )
    # Old recordings do not say at which line an operator ran.
    joined = ("lines", "operators") if any(row.operator for row in diff.breakdown) else ("lines",)
    for section in diff.sections:
        if not (diff.breakdown and section.method == "sampled" and section.name in joined):
            tables.append(_section(section, layout))
    if diff.memory:
        tables.append(replace(layout, top=None).table("Peak memory of a process", diff.memory, _MEMORY))
    return tables


def _section(section: TableDiff, layout: Layout) -> Table:
    """The rows that changed, the largest first, and then a few that may not have."""
    rows = sorted(section.rows, key=lambda row: (not _has_changed(row), -abs(row.impact)))
    title = f"{section.name.capitalize()}, {section.method}, per {section.per}"
    return _largest(title, rows, (*_figures(section.per), *_NAMES), layout)


def _largest(title: str, rows: Sequence[RowDiff], fields: Sequence[Field], layout: Layout) -> Table:
    changed = [place for place, row in enumerate(rows[:_MOST_ROWS], 1) if _has_changed(row)]
    shown = layout.top or max([*changed, _FEWEST_ROWS])
    rest = rows[shown:]
    note = (
        f"{len(rest):,} more, of which {sum(map(_has_changed, rest)) or 'none'} changed; --top N shows N rows"
    )
    return layout.table(title, rows[:shown], fields, note if rest else "")


def _has_changed(row: RowDiff) -> bool:
    return row.outcome != "same" and abs(row.impact) >= _VISIBLE_IMPACT
