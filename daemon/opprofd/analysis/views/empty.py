"""Why a view is empty, and how to fill it."""

from opprofd.analysis.report import Report
from opprofd.analysis.views.model import Table


def filled(tables: list[Table], why_empty: str) -> list[Table]:
    """Those with rows, or else the first with the reason."""
    if not any(table.rows for table in tables):
        tables[0].note = why_empty
    return [table for table in tables if table.rows] or tables[:1]


def why_not_sampled(report: Report, source: str, what: str) -> str:
    if report.tracing and not report.sources:
        return f"A trace file holds no {what}. `opprofd attach PID` records them."
    return f"No {what} were recorded. " + (_trouble(report, source) or "`opprofd check PID` says what works.")


def why_not_traced(report: Report, what: str, how: str = "") -> str:
    """`how` says what else it takes, once there are traced windows."""
    if report.tracing is not None:
        return f"The traced windows hold no {what}. {how}".strip()
    remedy = _trouble(report, "trace") or "Record with `opprofd attach PID --trace`."
    return f"Only tracing gives {what}, and there is no traced window here. {remedy}"


def _trouble(report: Report, source: str) -> str:
    row = next((row for row in report.sources if row.name == source and row.reason), None)
    if row is None:
        return ""
    return f"The {source} source said: {row.reason}" + (f" ({row.remedy})." if row.remedy else ".")
