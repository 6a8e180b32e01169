"""The model waits for its input: in the trainer itself, or for a worker process or thread."""

from opprofd.analysis.classify.rules import Activity
from opprofd.analysis.findings import thresholds
from opprofd.analysis.findings.evidence.hotspots import at, call_path, feeds_model, finding, hottest, who
from opprofd.analysis.findings.evidence.process_stats import JobStats, ProcessStats, Shares, only
from opprofd.analysis.findings.evidence.unclassified import blocked, unclassified_spot, writing
from opprofd.analysis.findings.evidence.workers import busiest_worker
from opprofd.common.units import format_share
from opprofd.protos.v1.verdict_pb2 import Finding

_IN_TRAINER = (
    "Load batches in worker processes (DataLoader num_workers > 0), "
    "or do this work once, ahead of training, and cache the result."
)
_IN_WORKERS = "Make this line cheaper or cache its result. Add workers if it waits or if cores are free."


def find(trainer: ProcessStats, job: JobStats) -> Finding | None:
    share = trainer.steady(_waiting_for_input, thresholds.DATA)
    if share is None:
        return None
    sites = _input_sites(trainer)
    own = hottest(sites)
    waits = only(sites, Activity.WORKER_WAIT, Activity.QUEUE_WAIT)
    lead = f"{format_share(share)} of the time goes to"
    if sum(waits.values()) <= share / 2:
        message = f"{lead} loading data{at(own)}"
        evidence = [_asleep(trainer), call_path(own)]
        return finding("data_loading", trainer, share, message, own, evidence, _IN_TRAINER)
    waiting = f"{who(trainer)} waits for batches{at(hottest(waits))}"
    worker = busiest_worker(trainer, job.helpers(trainer))
    if not worker:
        evidence = [waiting, "its workers' stacks were not seen"]
        message = f"{lead} waiting for data"
        return finding("data_loading", trainer, share, message, own, evidence, _IN_WORKERS)
    spot, culprit = worker.spot, worker.process
    evidence = [waiting, f"{worker.name} spends {format_share(spot.share)} of its time there"]
    if culprit is not trainer and culprit.cpu_starved >= thresholds.RUN_QUEUE:
        starved = format_share(culprit.cpu_starved)
        evidence.append(f"it waits for a core {starved} of the time: more will not help")
    message = f"{lead} waiting for data, which {worker.name} is making{at(spot)}"
    return finding("data_loading", culprit, share, message, spot, [*evidence, call_path(spot)], _IN_WORKERS)


def _waiting_for_input(one: ProcessStats) -> float:
    if one.training:
        return sum(_input_sites(one).values())
    if one.phases:
        return one.phases["data"]
    step_ns = sum(window.steps.counted.total_ns for window in one.windows)
    return sum(window.steps.reader.total_ns for window in one.windows) / step_ns if step_ns > 0 else 0.0


def _input_sites(one: ProcessStats) -> Shares:
    sites = one.sites(Activity.LOADING, Activity.WORKER_WAIT)
    for site, share in one.sites(Activity.QUEUE_WAIT).items():
        if feeds_model(site, one.training):
            sites[site] = share
    # A hand-written loader has no library frames. It shows by waiting just before the model runs.
    spot = unclassified_spot(one)
    if spot and blocked(one) >= spot.share / 2 and not writing(one) and feeds_model(spot.site, one.training):
        sites[spot.site] = spot.share
    return sites


def _asleep(one: ProcessStats) -> str:
    if one.asleep is None:
        return ""
    if one.asleep < thresholds.IDLE_CPU:
        return "the training thread computes there; it does not wait for I/O"
    return f"the training thread is asleep (I/O, sleep) for {format_share(one.asleep)} of the time"
