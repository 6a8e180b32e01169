"""The part of `data_loading` in which the trainer waits for a worker, or for the cores that workers use."""

from opprofd.analysis.breakdown import Slice, activities
from opprofd.analysis.breakdown.places import place_of
from opprofd.analysis.classify.matching import meaning_of
from opprofd.analysis.classify.rules import OPERATOR, Mark, Phase
from opprofd.analysis.findings import thresholds
from opprofd.analysis.findings.claims import Claim, described
from opprofd.analysis.findings.evidence.model import (
    called,
)
from opprofd.analysis.findings.evidence.process_stats import ProcessStats
from opprofd.analysis.findings.evidence.workers import Worker, busiest_worker, cores_used, usable_cores
from opprofd.analysis.findings.rows import Rows
from opprofd.analysis.findings.wording import at, who
from opprofd.analysis.window.wording import counted
from opprofd.common.units import format_share, ratio

ONCE = "do this work once, ahead of training, and keep the result"
CHEAPER = f"Make this line cheaper, or {ONCE}."

_ASKED = 4
_AS_COSTLY_AS_THE_MODEL = 0.7


def loader_workers(helpers: list[ProcessStats]) -> list[ProcessStats]:
    """Of the first few."""
    return [helper for helper in helpers[:_ASKED] if helper.rows.in_phase(Phase.DATA).share > 1 / 2]


def is_kept_busy(trainer: ProcessStats, helpers: list[ProcessStats]) -> bool:
    """Whether a worker process runs the user's code for most of its time."""
    worker = busiest_worker(trainer, helpers)
    if worker is None or worker.process is trainer:
        return False
    return worker.rows.where(lambda row: row.state == activities.RUNNING).weight >= thresholds.MOST


def only_indexes(loading: Rows) -> bool:
    """Whether they are what a loader costs even if its samples lie ready. That is much of a small model's step."""

    def is_the_loaders(row: Slice) -> bool:
        frames = called(row) if row.frame else row.stack[-1:]
        in_loader = bool(frames) and all("/utils/data/" in frame.file for frame in frames)
        return in_loader and row.state == activities.RUNNING

    own = loading.where(is_the_loaders)
    indexing = loading.where(
        lambda row: row.operator and Mark.PER_CALL in meaning_of(OPERATOR, row.operator).marks
    )
    return (own | indexing).part_of(loading) > 1 / 2 and own.share > indexing.share / 2


def taken_cores(trainer: ProcessStats, rows: Rows, helpers: list[ProcessStats]) -> Rows:
    """The loader's part of the wait for a core, by the CPU that its workers got."""
    waits = rows.doing(activities.CORE)
    if waits.weight < thresholds.PURE_WASTE:
        return waits * 0
    own, theirs = trainer.cpu or 0, cores_used(helpers, trainer)
    if theirs < _AS_COSTLY_AS_THE_MODEL * own or not loader_workers(helpers):
        return waits * 0
    return waits * ratio(theirs, max(usable_cores(trainer) - own, theirs))


def claim_for_workers(
    trainer: ProcessStats, waits: Rows, crowded_out: Rows, helpers: list[ProcessStats]
) -> Claim:
    seen = filter(None, (busiest_worker(trainer, helpers), _in_libraries(helpers)))
    worker = max(seen, key=lambda one: one.rows.weight, default=None)
    if worker is None:
        unseen = "no worker was seen at work, so the cause is not known"
        return Claim("data_loading", waits, f"waiting for data{waits.at}", evidence=[unseen])
    within = next(iter(worker.rows.by(lambda row: place_of(row.stack).within)), None)
    where = worker.rows.at or at(within)
    cause = f"waiting for data, which {worker.name} is making{where}"
    if worker.process is trainer:  # a thread's stacks do not say what it does at a line
        awake = worker.rows.where(lambda row: row.state == activities.RUNNING)
        evidence = [f"{worker.name} runs for {format_share(awake.share)} of its time"]
    else:
        evidence = [f"{worker.name}, of its own time: {described(worker.rows)}"]
    least = thresholds.WORTH_TELLING
    running = worker.process.rows.where(lambda row: row.state == activities.RUNNING)
    if worker.process is not trainer and worker.rows.share < running.share / 2:
        # It mostly collates and hands over, which is no fault of that line.
        crowded_out, least = crowded_out * 0, thresholds.MOST
    if crowded_out:
        least = thresholds.PURE_WASTE
        theirs, own = cores_used(helpers, trainer), trainer.cpu or 0
        evidence.append(f"the workers use {theirs:.1f} cores, and training gets {own:.1f}")
        if crowded_out.share > waits.share:
            cause = f"waiting for cores that the loader's workers use{where}"
    elif worker.process is not trainer:  # a busy host lengthens the wait for a worker, too
        least /= max(1 - worker.process.rows.doing(activities.CORE).share * (1 - waits.weight), least)
    advice = _advice(trainer, worker, helpers)
    return Claim(
        "data_loading",
        waits | crowded_out,
        cause,
        advice,
        evidence,
        least,
        behind=(worker.process, worker.rows) if worker.rows.line else None,
    )


def _in_libraries(helpers: list[ProcessStats]) -> Worker | None:
    """A worker's time in a data set, a transform or a collator that is all a library's."""
    for helper in loader_workers(helpers):
        work = helper.rows.where(lambda row: not row.frame and place_of(row.stack).within)
        if work.weight >= thresholds.WORTH_TELLING:
            return Worker(helper, who(helper), work)
    return None


def _advice(trainer: ProcessStats, worker: Worker, helpers: list[ProcessStats]) -> str:
    in_process = worker.process is trainer
    is_a_loaders = worker.rows.in_phase(Phase.DATA).part_of(worker.rows) > 1 / 2
    more = "threads" if in_process and not is_a_loaders else "workers (num_workers)"
    if worker.rows.where(lambda row: row.state != activities.RUNNING).part_of(worker.rows) > 1 / 2:
        return f"It mostly waits there, so more {more} would overlap their waits. Or {ONCE}."
    if in_process:
        return f"Threads share one GIL. Move this into a loader's worker processes, or {ONCE}."
    free = usable_cores(trainer) - cores_used([trainer, *helpers], trainer)
    if free < 1 or worker.process.rows.doing(activities.CORE).weight >= thresholds.WORTH_TELLING:
        return f"{CHEAPER} More workers would not help, since they would find no free core."
    return f"Add workers (num_workers): the job may use {counted(int(free), 'more core')}. {CHEAPER}"
