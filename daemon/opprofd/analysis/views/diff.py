"""The tables of a comparison."""

from opprofd.analysis.diff import RowDiff, TableDiff
from opprofd.analysis.views.fields import Field
from opprofd.analysis.views.layout import Layout
from opprofd.analysis.views.model import Table

_MOST_ROWS = 10
_FEWEST_ROWS = 4
_VISIBLE_IMPACT = 0.001


def relative_change(row: RowDiff) -> str:
    return "new" if row.change is None else "gone" if not row.after_ms else f"{row.change:+.0%}"


_FIELDS = (  # names last, since those of kernels run to hundreds of characters
    Field("A", "time", "before_ms"),
    Field("B", "time", "after_ms"),
    Field("B - A", "time", "delta_ms"),
    Field("change", "id", relative_change),
    Field("is", "id", lambda row: "noise" if row.outcome == "same" else row.outcome),
    Field("name", "text", "name"),
    Field("shapes", "text", "shapes"),
)


def diff_table(section: TableDiff, layout: Layout) -> Table:
    """The rows that changed, the largest first, and then a few that may not have."""

    def has_changed(row: RowDiff) -> bool:
        return row.outcome != "same" and abs(row.impact) >= _VISIBLE_IMPACT

    rows = sorted(section.rows, key=lambda row: (not has_changed(row), -abs(row.impact)))
    shown = layout.top or min(max(sum(map(has_changed, rows)), _FEWEST_ROWS), _MOST_ROWS)
    rest = rows[shown:]
    note = (
        f"{len(rest):,} more, of which {sum(map(has_changed, rest)) or 'none'} changed; --top N shows N rows"
    )
    title = f"{section.name.capitalize()}, {section.method}, per {section.per}"
    return layout.table(title, rows[:shown], _FIELDS, note if rest else "")
