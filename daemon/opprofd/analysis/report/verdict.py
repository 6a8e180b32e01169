"""Findings as the report holds them."""

from msgspec import Struct

from opprofd.analysis.window import present
from opprofd.analysis.window.stacks import Frame
from opprofd.common.units import ms
from opprofd.protos.v1 import verdict_pb2


class FindingRow(Struct):
    kind: str
    host: str | None
    pid: int | None
    rank: int | None
    share: float | None
    message: str
    frame: Frame | None
    evidence: list[str]
    advice: str
    step_ms: float | None = None
    """What it costs in each step."""
    job: str | None = None
    """Its id, or USER/ID where two jobs of the report share one."""
    since_unix_ms: float | None = None
    until_unix_ms: float | None = None
    """Only for what happened at a certain time: a slowdown, a hang, or running out of memory."""


class VerdictLine(Struct):
    outcome: str
    """no_bottleneck, finding, hung or cannot_tell."""
    headline: str
    summary: str = ""
    """Where the time goes: the largest phase, operator and line."""


def verdict_line(verdict: verdict_pb2.Verdict) -> VerdictLine | None:
    if not verdict.outcome:
        return None
    return VerdictLine(
        verdict_pb2.Outcome.Name(verdict.outcome).removeprefix("OUTCOME_").lower(),
        verdict.headline,
        verdict.summary,
    )


def finding_rows(verdict: verdict_pb2.Verdict, job: str | None = None) -> list[FindingRow]:
    return [
        FindingRow(
            kind=finding.kind,
            host=finding.host or None,
            pid=present(finding, "pid"),
            rank=present(finding, "rank"),
            share=finding.share if finding.HasField("share") else None,
            message=finding.message,
            frame=Frame(finding.function, finding.file, finding.line) if finding.file else None,
            evidence=list(finding.evidence),
            advice=finding.advice,
            step_ms=finding.step_ms if finding.HasField("step_ms") else None,
            since_unix_ms=ms(finding.since_unix_ns) if finding.HasField("since_unix_ns") else None,
            until_unix_ms=ms(finding.until_unix_ns) if finding.HasField("until_unix_ns") else None,
            job=job,
        )
        for finding in verdict.findings
    ]
