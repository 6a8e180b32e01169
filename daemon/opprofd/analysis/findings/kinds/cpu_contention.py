"""The trainer is ready to run but gets no core: too many threads, other processes, or a cgroup's quota."""

from opprofd.analysis.classify.rules import WAITS
from opprofd.analysis.findings import thresholds
from opprofd.analysis.findings.evidence.hotspots import at, call_path, finding, hottest, who
from opprofd.analysis.findings.evidence.process_stats import JobStats, ProcessStats
from opprofd.common.units import format_share
from opprofd.protos.v1.verdict_pb2 import Finding

_QUOTA = "Raise the container's CPU limit, or set OMP_NUM_THREADS and the workers to fit it."
_THREADS = (
    "Lower OMP_NUM_THREADS (torch.set_num_threads) to the cores that this process has, or give it more."
)
_HELPERS = "Run fewer or cheaper helper processes, or give the job more cores."
_OTHERS = "Look for the other users of these cores (top), run fewer ranks on the node, or widen the affinity."


def find(trainer: ProcessStats, job: JobStats) -> Finding | None:
    throttled = trainer.steady(lambda one: min(one.throttled, 1 - (one.asleep or 0)), thresholds.THROTTLED)
    share = trainer.steady(_without_core, thresholds.RUN_QUEUE)
    wanted = _wanted(trainer)
    if wanted < thresholds.RUN_QUEUE or (share is None and throttled is None):
        return None
    share = max(share or 0, throttled or 0)
    cores = trainer.windows[-1].host_figures.usable_cores.last
    evidence = [f"its threads ask for {wanted:.1f} cores and get {trainer.cpu or 0:.1f}"]
    evidence.append(f"its affinity and quota allow {cores:g}" if cores else "")
    lead = f"{who(trainer)} waits for a core {format_share(share)} of the time"
    helper = max(job.helpers(trainer), key=lambda one: one.cpu or 0, default=None)
    spot = hottest({site: part for site, part in trainer.training.items() if site.phase != "backward"})
    # Only a quota gives a fraction of a core.
    if throttled or (cores % 1 and (trainer.cpu or 0) >= thresholds.CORES_USED * cores):
        message, advice = f"{lead}: its cgroup's CPU quota throttles it", _QUOTA
    elif cores and wanted > max(cores, 1) * thresholds.OVERSUBSCRIBED:
        message, advice = f"{lead}: it has more busy threads than cores", _THREADS
    elif helper and sum(map(_wanted, job.helpers(trainer))) >= max(cores - wanted, 0) + thresholds.RUN_QUEUE:
        spot = hottest({site: part for site, part in helper.training.items() if site.activity not in WAITS})
        message = f"{lead}: the job's other processes take them, such as {who(helper)}{at(spot)}"
        evidence.append(call_path(spot))
        return finding("cpu_contention", helper, share, message, spot, evidence, _HELPERS)
    else:
        message, advice = f"{lead}: other processes take them", _OTHERS
    return finding("cpu_contention", trainer, share, message, spot, evidence, advice)


def _wanted(one: ProcessStats) -> float:
    return sum(map(sum, one.thread_load.values()))


def _without_core(one: ProcessStats) -> float:
    # The training thread may sleep at a barrier while the threads of its pool queue for a core.
    queued = sum(queued for _, queued in one.thread_load.values())
    cores = one.windows[-1].host_figures.usable_cores.last
    # Some pools keep spare threads, which costs nothing while the cores are theirs.
    wanted = _wanted(one)
    spare = (one.cpu or 0) >= thresholds.CORES_USED * cores and wanted < thresholds.SPARE_THREADS * cores
    return max(one.cpu_starved, 0.0 if spare else queued / max(wanted, 1.0))
