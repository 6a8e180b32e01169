"""A view of the report as CSV."""

import csv
import io
from collections.abc import Sequence
from typing import BinaryIO

from opprofd.analysis.views import Table, Value
from opprofd.common.errors import UsageError
from opprofd.common.text import printable

_FORMULA_STARTS = tuple("=+-@＝＋－＠")


def write_view(tables: Sequence[Table], file: BinaryIO, columns: Sequence[str] | None) -> None:
    """Several tables become one, with the columns of all and a first one that says which a row is from."""
    tables = [table for table in tables if table.rows]
    keys = list(dict.fromkeys(column.key for table in tables for column in table.columns))
    keys = ["table", *keys] if len(tables) > 1 else keys
    if unknown := [name for name in columns or () if name not in keys]:
        raise UsageError(f"--columns: this view has no {unknown[0]!r}", f"choose from {', '.join(keys)}")
    text = io.StringIO()
    writer = csv.DictWriter(text, columns or keys, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    for table in tables:
        for row in table.rows:
            cells = {
                column.key: cell(value if isinstance(value, int | float | None) else column.format(value))
                for column, value in zip(table.columns, row, strict=True)
            }
            writer.writerow({"table": cell(table.title), **cells})
    file.write(text.getvalue().encode())


def cell(value: Value) -> Value:
    """Text that a spreadsheet would run gets an apostrophe in front."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
