"""Checkpoints are saved so often, or so slowly, that they hold training up. A single one is no fault."""

from opprofd.analysis.classify.rules import MODEL_PHASES, Activity
from opprofd.analysis.findings import thresholds
from opprofd.analysis.findings.evidence.hotspots import at, call_path, finding, hottest
from opprofd.analysis.findings.evidence.process_stats import JobStats, ProcessStats
from opprofd.analysis.findings.evidence.unclassified import unclassified_spot, writing, written_bytes_a_second
from opprofd.common.units import format_bytes, format_share
from opprofd.protos.v1.verdict_pb2 import Finding
from opprofd.protos.v1.window_pb2 import Window

_ADVICE = "Save less often, or copy the state and write it from another thread or process."
# Where phases are unknown, this many samples between two saves show that they are two.
_SAMPLES_BETWEEN = 5


def find(trainer: ProcessStats, job: JobStats) -> Finding | None:
    saving = [window for window in trainer.windows if _saves(window)]
    if trainer.phases["checkpoint"] >= thresholds.CHECKPOINT:
        share: float | None = trainer.phases["checkpoint"]
        spot = hottest(trainer.during(saving).sites(Activity.CHECKPOINT))
    else:
        share = trainer.share(Activity.CHECKPOINT)
        spot = hottest(trainer.sites(Activity.CHECKPOINT))
    if (share or 0) < thresholds.CHECKPOINT or not _repeats(trainer, saving):
        share, spot = trainer.steady(writing, thresholds.CHECKPOINT), unclassified_spot(trainer)
    if share is None:
        return None
    written = written_bytes_a_second(trainer)
    evidence = [f"the process writes {format_bytes(written)} a second" if written else "", call_path(spot)]
    message = f"{format_share(share)} of the time goes to saving{at(spot)}"
    return finding("checkpoint", trainer, share, message, spot, evidence, _ADVICE)


def _saves(window: Window) -> bool:
    return any(phase.name == "checkpoint" and phase.wall_ns for phase in window.python.phases)


def _repeats(trainer: ProcessStats, saving: list[Window]) -> bool:
    """Whether it saved, trained and saved again."""
    marked = set(map(id, saving))
    trains = any(trainer.phases[phase] for phase in MODEL_PHASES)
    # With no phases to show training in between, saving all through the time has to do.
    throughout = not trains and trainer.steady(
        lambda one: one.share(Activity.CHECKPOINT), thresholds.CHECKPOINT
    )
    saves, since_save = 0, _SAMPLES_BETWEEN
    for window in trainer.windows:
        if marked and id(window) not in marked:
            since_save = _SAMPLES_BETWEEN
        elif not window.python.stack_series:
            # The order is lost: only a window that also trained is known to hold an end of a save.
            saves += id(window) in marked and since_save >= _SAMPLES_BETWEEN
            since_save = 0
        else:
            for site in trainer.cache.in_order([window]):
                if site.activity is Activity.CHECKPOINT:
                    saves += since_save >= _SAMPLES_BETWEEN
                    since_save = 0
                elif throughout or site.phase in MODEL_PHASES:
                    since_save = _SAMPLES_BETWEEN
                elif not trains:
                    since_save += 1
        if saves >= thresholds.CHECKPOINT_REPEATS:
            return True
    # One save has two ends, so a third window that both saves and trains belongs to another.
    mixed = sum(any(phase.name in MODEL_PHASES for phase in window.python.phases) for window in saving)
    return mixed > 2 * (thresholds.CHECKPOINT_REPEATS - 1)
