"""The result of a comparison, which is also its JSON document."""

from typing import Literal

from msgspec import Struct

from opprofd.analysis.diff.rows import SourceLine

SCHEMA = 1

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
    steps: int | None = None
    step_method: str | None = None
    step_unit: str | None = None
    step_ms: float | None = None
    hung: bool = False


class Throughput(Struct):
    unit: str
    before_per_second: float
    after_per_second: float
    step_change: float
    """Of the step time, relative to before. The limit applies to this."""
    step_change_low: float | None
    """The 95% interval, which is unknown if a side has only one step."""
    step_change_high: float | None
    outcome: Outcome


class BreakdownDiff(RowDiff, kw_only=True):
    """Its name is the operator, or else the activity. A frame's line is 0 if the function was edited."""

    activity: str
    operator: str | None
    phase: str


class MemoryDiff(Struct):
    name: str
    before_bytes: int
    after_bytes: int
    delta_bytes: int
    change: float


class Diff(Struct):
    schema: int
    before: ComparedRun
    after: ComparedRun
    throughput: Throughput | None
    step: RowDiff | None
    breakdown: list[BreakdownDiff]
    """In milliseconds a step, the largest change first."""
    memory: list[MemoryDiff]
    sections: list[TableDiff]
    notes: list[str]
    fail_above: float | None
    failed: bool
    judged: bool
    """False if a regression beyond the limit can be neither shown nor ruled out."""
    not_judged_because: str | None
    record_ms: float | None
    """How long each recording should be to settle that, if a longer one would."""
    regressions: list[Regression]
