"""One of the user's functions takes the time, outside any operator: it interprets, or it waits."""

from opprofd.analysis.classify.rules import Activity
from opprofd.analysis.findings import thresholds
from opprofd.analysis.findings.evidence.hotspots import at, call_path, feeds_model, finding, hottest
from opprofd.analysis.findings.evidence.process_stats import JobStats, ProcessStats, Shares
from opprofd.analysis.findings.evidence.unclassified import blocked, interpreting, unclassified_spot
from opprofd.analysis.findings.evidence.workers import busiest_worker
from opprofd.common.units import format_share
from opprofd.protos.v1.verdict_pb2 import Finding

_INTERPRETS = (
    "Replace the loop with tensor operations, run it less often, or move it off the training thread."
)
_PREPARES = " It runs just before the model: if it prepares the batch, move it into a loader's workers."
_WAITS = "Take the wait (a sleep, a lock, a file or a network call) out of the step, or do it less often."


def find(trainer: ProcessStats, job: JobStats) -> Finding | None:
    if not trainer.training:
        return _without_stacks(trainer)
    return _interprets(trainer) or _waits(trainer, job)


def _without_stacks(trainer: ProcessStats) -> Finding | None:
    share = trainer.steady(
        lambda one: interpreting(one) - one.phases["data"], thresholds.PYTHON_WITHOUT_STACKS
    )
    if share is None:
        return None
    message = f"{format_share(share)} of the time goes to Python itself"
    return finding(
        "python_overhead", trainer, share, message, None, ["no stacks show in which line"], _INTERPRETS
    )


def _interprets(trainer: ProcessStats) -> Finding | None:
    spot = unclassified_spot(trainer)
    if not spot or spot.share < thresholds.PYTHON_IN_ONE_FUNCTION:
        return None
    share = trainer.steady(
        lambda one: min(interpreting(one), one.share(Activity.UNCLASSIFIED)), thresholds.PYTHON
    )
    if share is None:
        return None
    evidence = [f"that function takes {format_share(spot.share)} of the time", call_path(spot)]
    message = (
        f"{format_share(share)} of the time goes to Python itself, most of it{at(spot) or ' in a library'}"
    )
    advice = _INTERPRETS + _PREPARES * feeds_model(spot.site, trainer.training)
    return finding("python_overhead", trainer, share, message, spot, evidence, advice)


def _waits(trainer: ProcessStats, job: JobStats) -> Finding | None:
    share = trainer.steady(lambda one: blocked(one) + sum(_library_waits(one).values()), thresholds.BLOCKED)
    in_library = sum(_library_waits(trainer).values()) > blocked(trainer)
    spot = hottest(_library_waits(trainer)) if in_library else unclassified_spot(trainer)
    if share is None or not spot:
        return None
    evidence = ["the training thread is asleep there, not computing", call_path(spot)]
    if in_library and (other := busiest_worker(trainer, job.helpers(trainer))):
        evidence.append(f"meanwhile {other.name} is{at(other.spot)}")
    message = f"{format_share(share)} of the time goes to waiting{at(spot)}"
    return finding("python_overhead", trainer, share, message, spot, evidence, _WAITS)


def _library_waits(one: ProcessStats) -> Shares:
    """Except those for the model's input, which are data loading."""
    queues = one.sites(Activity.QUEUE_WAIT).items()
    others = {site: share for site, share in queues if not feeds_model(site, one.training)}
    return one.sites(Activity.LOCK_WAIT) | others
