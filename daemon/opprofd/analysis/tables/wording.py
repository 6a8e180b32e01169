"""Frames and shapes in few characters, and the reasons why a view is empty."""

import json
from typing import Any

from opprofd.analysis.report import Report
from opprofd.analysis.stacks import Frame


def place(frame: Frame | None) -> str | None:
    if frame is None:
        return None
    if not frame.file:
        return frame.function
    return f"{frame.function} {frame.file.rpartition('/')[2]}:{frame.line}"


def shapes_text(shapes: list[Any]) -> str | None:
    """Like [256,768]x[768,512]. The scalars that follow the last tensor say nothing, and are left out."""
    parts = [json.dumps(shape, separators=(",", ":")) for shape in shapes]
    while len(parts) > 1 and parts[-1] == "[]":
        parts.pop()
    return "x".join(parts) or None


def dtypes_text(dtypes: list[Any]) -> str | None:
    named = (str(dtype) for dtype in dtypes if dtype not in ("", "Scalar", "ScalarList"))
    return ",".join(dict.fromkeys(named)) or None


def is_trace_file(report: Report) -> bool:
    return report.tracing is not None and not report.sources


def why_not_sampled(report: Report, source: str, what: str) -> str:
    if is_trace_file(report):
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
