"""From a kind's claim on some rows to its finding, whose share, line and evidence come from those rows alone."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from opprofd.analysis.breakdown import Slice, activities
from opprofd.analysis.breakdown.wording import activity_text
from opprofd.analysis.classify.labels import GPU_WAIT
from opprofd.analysis.classify.rules import Phase
from opprofd.analysis.findings import thresholds
from opprofd.analysis.findings.evidence.failed_samples import too_many_failures
from opprofd.analysis.findings.evidence.process_stats import JobStats, ProcessStats
from opprofd.analysis.findings.evidence.progress.serving import waits_for_requests
from opprofd.analysis.findings.rows import Rows, function_of
from opprofd.analysis.findings.wording import FEW_LISTED, at, call_path, of_the_time
from opprofd.analysis.window.stacks import Frame
from opprofd.analysis.window.wording import file_and_line
from opprofd.common.units import format_share
from opprofd.protos.v1.verdict_pb2 import Finding

_NOTABLE = 0.03  # of the rows
_OVERLAP = 0.1


class Claim(NamedTuple):
    kind: str
    rows: Rows
    cause: str
    """Completes "62% of the time goes to"."""
    advice: str = ""
    evidence: Sequence[str] = ()
    """What the rows do not say themselves."""
    least: float = thresholds.WORTH_TELLING
    """The weight below which it is no finding."""
    steady: bool = True
    """The rows must occur throughout, and not in one episode."""
    behind: tuple[ProcessStats, Rows] | None = None
    """Whom the rows wait for, and what that process or thread does. It gives the finding its line."""


RowKind = Callable[[ProcessStats, Rows, JobStats], Claim | None]


def claimed(kinds: Iterable[RowKind], one: ProcessStats, job: JobStats) -> Iterator[Finding]:
    return (_finding_of(claim, one) for claim in granted(kinds, one, job))


def episode(kinds: Iterable[RowKind], one: ProcessStats, job: JobStats) -> str:
    """Says so if most of the time would be a finding, had it not come all at once."""
    for claim in granted(kinds, one, job, in_episodes=True) if one.may_have_episode else ():
        if claim.rows.weight >= thresholds.MOST and claim.steady and not is_steady(claim.rows, one):
            return f"{format_share(claim.rows.share)} of the time went to {claim.cause}, which may not happen again"
    return ""


def granted(
    kinds: Iterable[RowKind], one: ProcessStats, job: JobStats, in_episodes: bool = False
) -> Iterator[Claim]:
    """Each kind is shown the rows that none before it has claimed."""
    left, failures = one.rows - waits_for_requests(one), too_many_failures(one.window)
    asked: tuple[RowKind, Rows] | None = None
    may_have_episode = in_episodes
    for kind in kinds:
        if asked == (kind, left):  # it would give the same answer
            continue
        claim, asked = kind(one, left, job) if left else None, (kind, left)
        if claim is None or not (rows := claim.rows & left):
            continue
        # It must hold even if every sample that failed spoke against it. Only the wait for a core needs none.
        doubt = failures.share if failures and rows - rows.doing(activities.CORE) else 0
        if rows.weight - doubt < claim.least:
            continue
        if in_episodes or not claim.steady or is_steady(rows, one):
            left -= rows
            yield claim._replace(rows=rows)
        else:
            may_have_episode = True
    one.may_have_episode = may_have_episode


def is_steady(rows: Rows, one: ProcessStats) -> bool:
    """Whether each third of the time has its part of them."""

    def key(row: Slice) -> object:
        return row.activity, row.phase, function_of(row)

    def is_alike(row: Slice) -> bool:
        # A third may have too few samples to say what it slept for, or where it did what they do.
        is_unnamed = asleep and (row.activity, row.state) == (activities.UNKNOWN, activities.SLEEPING)
        return key(row) in keys or is_unnamed or (not row.stack and (row.activity, row.operator) in doings)

    keys, doings = set(map(key, rows)), {(row.activity, row.operator) for row in rows}
    asleep = rows.where(lambda row: row.state == activities.SLEEPING).part_of(rows) > 1 / 2
    least = thresholds.STEADY * min(rows.weight, thresholds.WORTH_TELLING)
    # Loading the agent and saving a traced window can take up most of a third.
    thirds = (third.rows for third in one.thirds if not _is_mostly_ours(third.rows))
    return all(third.where(is_alike).weight >= least for third in thirds if third)


def _is_mostly_ours(rows: Rows) -> bool:
    return rows.doing(activities.PROFILER).part_of(rows - rows.doing(activities.CORE)) > 1 / 2


def _finding_of(claim: Claim, one: ProcessStats) -> Finding:
    rows, step_ms = claim.rows, one.ms_a_step(claim.rows.share)
    culprit, cause = claim.behind or (one, rows)
    message = f"{of_the_time(rows.share, step_ms)} goes to {claim.cause}"
    evidence = [described(rows), *claim.evidence, call_path(cause.stack)]
    if one.rows.doing(activities.CORE).share >= thresholds.CONTENTION and not rows.doing(activities.CORE):
        evidence.insert(
            0, f"that is {format_share(rows.weight)} of the time in which it is not waiting for a core"
        )
    if (failures := too_many_failures(one.window)) and not rows.doing(activities.CORE):
        evidence.append(f"{format_share(failures.share)} of the samples failed, so these shares are rough")
    if (busy := one.gpu_busy or 0) + rows.share > 1 + _OVERLAP:
        evidence.append(
            f"the GPU works meanwhile, so no more than its idle {format_share(1 - busy)} can be gained"
        )
    return finding(claim.kind, culprit, rows.share, message, cause.line, evidence, claim.advice, step_ms)


def described(rows: Rows) -> str:
    """The largest few, each with its share of the thread's time."""
    largest = list(rows.by(lambda row: (activity_text(row), row.frame)).items())[:FEW_LISTED]
    largest[1:] = [(key, own) for key, own in largest[1:] if own.part_of(rows) >= _NOTABLE]
    return "; ".join(f"{format_share(own.share)} {text}{at(line)}" for (text, line), own in largest)


def largest_parts(rows: Rows) -> str:
    """What every verdict says of where the time goes."""
    waits = rows.doing(activities.GPU)
    if waits.weight > 1 / 2:  # then the phases and operators on the host say nothing of the step
        where = (
            f" {'chiefly ' * waits.at.startswith(',')}at {file_and_line(waits.line)}" if waits.line else ""
        )
        return f"the host waits for the GPU ({format_share(waits.share)}){where}"
    own = rows - rows.doing(activities.PROFILER)
    known = own.where(lambda row: row.frame or row.phase != Phase.OTHER or row.activity != activities.UNKNOWN)
    groups: dict[str, dict[str, Rows]] = {
        "phase": (known - waits).by(lambda row: row.phase),
        "operator": known.by(lambda row: GPU_WAIT if row.activity == activities.GPU else row.operator),
        "line": known.by(lambda row: file_and_line(row.frame) if row.frame else None),
    }
    parts = [
        f"the largest {noun} is {name} ({format_share(part.share)})"
        for noun, named in groups.items()
        for name, part in islice(named.items(), 1)
    ]
    parts[1:] = [part.replace(" is ", " ", 1) for part in parts[1:]]
    return " and ".join(filter(None, (", ".join(parts[:-1]), *parts[-1:])))


def finding(
    kind: str,
    culprit: ProcessStats,
    share: float | None,
    message: str,
    line: Frame | None,
    evidence: Iterable[str],
    advice: str,
    step_ms: float | None = None,
    during: tuple[int, int] | None = None,
) -> Finding:
    """Kinds that are about the whole run call this themselves. Empty strings among the evidence are left out."""
    result = Finding(
        kind=kind,
        host=culprit.host,
        pid=culprit.process.pid or None,  # a trace file may name no process
        rank=culprit.rank,
        share=None if share is None else min(max(share, 0.0), 1.0),
        step_ms=step_ms,
        message=message,
        evidence=filter(None, evidence),
        advice=advice,
    )
    if during:
        result.since_unix_ns, result.until_unix_ns = during
    if line:
        result.function, result.file, result.line = line.function, line.file, line.line
    return result
