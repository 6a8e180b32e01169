"""One line takes longer with every step, while the rest of the step does not."""

import math
from typing import NamedTuple

from opprofd.analysis.breakdown import Slice, activities
from opprofd.analysis.breakdown.wording import activity_text
from opprofd.analysis.classify.rules import Phase
from opprofd.analysis.findings import thresholds
from opprofd.analysis.findings.claims import Claim
from opprofd.analysis.findings.evidence.model import is_autograds
from opprofd.analysis.findings.evidence.process_stats import JobStats, ProcessStats
from opprofd.analysis.findings.kinds.waste.upkeep import GROWING_CAT, joins
from opprofd.analysis.findings.rows import Rows
from opprofd.analysis.window.stacks import Frame
from opprofd.common.units import format_ms

_HISTORY = (
    "It seems to work on all that earlier steps have left. Keep a running total, or only the latest part."
)
_GRAPH = (
    "The graph may reach back through earlier steps. Detach what is carried from one step to the next, "
    "such as a hidden state or a running loss, and drop retain_graph=True."
)
_WORKING = (activities.OPERATOR, activities.PYTHON, activities.NATIVE)


class _Cost(NamedTuple):
    work_ms: float
    """Of a whole step, without its waits."""
    part: float
    """The line's."""
    samples: int


def claim(trainer: ProcessStats, rows: Rows, job: JobStats) -> Claim | None:
    own, thirds = rows.largest(_line), trainer.thirds
    if own.weight < thresholds.WORTH_TELLING or len(thirds) < 3:
        return None
    costs: list[_Cost] = []
    for third in thirds:  # each takes a breakdown, so the first that has not grown ends the search
        cost = _cost(third, own.line)
        if not cost or (costs and cost.work_ms <= thresholds.GROWING_COST * costs[-1].work_ms):
            return None
        costs.append(cost)
    typical = next(iter(own.largest(activity_text)))
    advice = _GRAPH if typical.phase == Phase.BACKWARD else _HISTORY
    advice = GROWING_CAT if joins(typical.operator or "") or joins(typical.context) else advice
    # A part that is nearly all cannot grow. These two are never that large in a healthy step.
    outsized = {GROWING_CAT: thresholds.MOST, _GRAPH: thresholds.NEARLY_ALL}
    is_outsized = advice in outsized and costs[-1].part >= outsized[advice]
    if not is_outsized and not _gains(costs[0], costs[-1]):
        return None
    doing = "the backward pass" if typical.phase == Phase.BACKWARD else activity_text(typical)
    cause = f"{doing}{own.at}, which takes longer with every step"
    series = "{}, {} and {}".format(*(format_ms(cost.part * cost.work_ms) for cost in costs))
    return Claim(
        "costly_operator", own, cause, advice, [f"in each third of the time it took {series} a step"]
    )


def claim_long_graph(trainer: ProcessStats, rows: Rows, job: JobStats) -> Claim | None:
    """After a while its growth is too slow to see. But no healthy backward pass is nearly the whole step."""
    if not trainer.steps or trainer.steps.count < thresholds.FEWEST_FOR_TREND:
        return None
    own = rows.where(is_autograds).doing(*_WORKING)
    own *= own.part_of(trainer.rows.doing(*_WORKING)) >= thresholds.NEARLY_ALL
    cause = f"the backward pass{own.at}, which normally takes only about twice as long as the forward pass"
    return Claim("costly_operator", own, cause, _GRAPH, least=thresholds.MOST)


def _line(row: Slice) -> Frame | None:
    return row.frame if row.activity in _WORKING and row.phase != Phase.EVALUATION else None


def _cost(third: ProcessStats, line: Frame | None) -> _Cost | None:
    working = third.rows.doing(*_WORKING)
    work_ms = third.ms_a_step(working.share)
    samples = sum(row.samples for row in third.window.native.lines if row.tid == third.training_tid)
    if not (work_ms and samples and third.steps and third.steps.count >= thresholds.FEWEST_FOR_TREND):
        return None
    return _Cost(work_ms, working.where(lambda row: row.frame == line).part_of(working), samples)


def _gains(first: _Cost, last: _Cost) -> bool:
    """A core that became slower, or larger batches, would lengthen the step but leave the line's part as it was."""
    mean = (first.part + last.part) / 2
    error = math.sqrt(max(mean * (1 - mean), 0) * (1 / first.samples + 1 / last.samples))
    return last.part - first.part > thresholds.SIGNIFICANCE * error
