"""Whether the traced windows saw the whole loop. A few updates in a burst say nothing of the rollout."""

from opprofd.analysis.breakdown import activities
from opprofd.analysis.classify.rules import Phase
from opprofd.analysis.classify.user_code import user_frames
from opprofd.analysis.report import Report
from opprofd.analysis.report.breakdown import BreakdownRow
from opprofd.analysis.window.stacks import Frame
from opprofd.analysis.window.wording import file_and_line, file_label
from opprofd.common.grouping import sum_by_key
from opprofd.common.units import ratio

_MUCH = 0.25
_STRAY = 0.05
"""Of a line's time. Less than this in operators may be samples of the next line."""


def missed_by_tracing(report: Report) -> tuple[float, str] | None:
    """The least share of the trainers' time that no traced window saw, and where most of it is, if it is much.

    A line that calls operators, and that no traced call came from, did not run in a traced window. Nor did
    the functions that lead only to such lines.
    """
    frames = {frame for call in report.calls for frame in call.frames}
    rows = [row for row in report.breakdown if row.role == "trainer"]
    if not frames or not rows:
        return None
    traced, functions = set(map(_line, frames)), set(map(_function, frames))
    wall = sum_by_key((row.frame, row.wall_ms) for row in rows)
    operators = sum_by_key((row.frame, row.wall_ms) for row in rows if row.frame and _calls_operators(row))
    unseen = {
        line for line, ms in operators.items() if _line(line) not in traced and ms > _STRAY * wall[line]
    }
    trainers = {(row.host, row.pid) for row in rows}
    stacks = [
        (user_frames(row.frames), row.wall_ms)
        for row in report.stacks
        if row.training and (row.host, row.pid) in trainers
    ]

    def branch(own: tuple[Frame, ...]) -> str | None:
        outermost = next((frame for frame in own if _function(frame) not in functions), None)
        return f"{outermost.function} ({file_label(outermost.file)})" if outermost else None

    branches = {branch(own) for own, _ in stacks if own and own[-1] in unseen} - {None}
    missed = sum_by_key(
        (branch(own) or file_and_line(own[-1]), ratio(wall_ms, sum_ms))
        for sum_ms in [sum(wall_ms for _, wall_ms in stacks)]
        for own, wall_ms in stacks
        if own and (own[-1] in unseen or branch(own) in branches)
    )
    if all(call.phase != Phase.EVALUATION for call in report.calls):  # which may share a line with training
        at_traced = (row for row in rows if row.frame and _line(row.frame) in traced)
        evaluating = (row.share for row in at_traced if row.phase == Phase.EVALUATION)
        missed[Phase.EVALUATION] = sum(evaluating) / len(trainers)
    share = min(sum(missed.values()), 1)
    return (share, max(missed, key=missed.__getitem__)) if share >= _MUCH else None


def _line(frame: Frame) -> tuple[str, int]:
    return frame.file, frame.line


def _function(frame: Frame) -> tuple[str, str]:
    """A sampled method has its class, and a traced one has not."""
    return frame.file, frame.function.rpartition(".")[2]


def _calls_operators(row: BreakdownRow) -> bool:
    """A traced backward operator stands under its forward line, and a sampled one under `backward()`."""
    return row.activity == activities.OPERATOR and row.phase != Phase.BACKWARD and not row.estimated
