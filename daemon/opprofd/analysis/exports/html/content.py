"""What the page says, as data. Names are made printable here, and the scripts only ever set them as text."""

from pathlib import PurePath
from typing import Any

import msgspec

from opprofd.analysis.exports.html.charts import charts
from opprofd.analysis.exports.html.flame import flame_data
from opprofd.analysis.exports.weights import choose, measures
from opprofd.analysis.profile import Profile
from opprofd.analysis.views import Table, overview
from opprofd.analysis.views.catalogue import page_tables
from opprofd.common.text import printable


def page_content(profile: Profile, weight: str | None) -> dict[str, Any]:
    report, found = profile.report, measures(profile.totals)
    sections, folded = page_tables(report)
    file_notes = [overview.SourceNote("lost", "files", note) for note in profile.notes]
    text = {
        "title": _title(profile),
        "facts": overview.facts(report, detailed=True),
        "start": report.start,
        "tiles": overview.tiles(report),
        "verdict": report.verdict,
        "findings": report.findings,
        "phases": report.phases,
        "charts": charts(report, profile.history),
        "sections": {name: _with_texts(table) for name, table in sections.items()},
        "tables": list(map(_with_texts, folded)),
        "gaps": overview.source_notes(report, detailed=True) + file_notes,
    }
    return {
        **_printable(msgspec.to_builtins(text)),
        "flame": flame_data(found),
        "weight": choose(found, weight) if found else None,
    }


def _with_texts(table: Table) -> dict[str, Any]:
    """A cell that is not text already becomes its value, to sort by, and its text."""
    rows = [
        [
            value if isinstance(value, str) else (value, column.format(value))
            for column, value in zip(table.columns, row, strict=True)
        ]
        for row in table.rows
    ]
    details = [list(map(_with_texts, tables)) for tables in table.details]
    return msgspec.structs.asdict(table) | {"rows": rows, "details": details}


def _title(profile: Profile) -> str:
    names = (process.name for process in profile.report.processes if process.name)
    return next(names, None) or ", ".join(PurePath(file).name for file in profile.name.split(", "))


def _printable(value: Any) -> Any:
    if isinstance(value, str):
        return printable(value)
    if isinstance(value, dict):
        return {key: _printable(item) for key, item in value.items()}
    return list(map(_printable, value)) if isinstance(value, list | tuple) else value
