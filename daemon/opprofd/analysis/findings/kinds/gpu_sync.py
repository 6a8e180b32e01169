"""The host waits for the GPU's results in mid-step, and the GPU then waits for the host."""

from opprofd.analysis.classify.matching import meaning_of
from opprofd.analysis.classify.rules import OPERATOR, Activity, Mark
from opprofd.analysis.findings import thresholds
from opprofd.analysis.findings.evidence.hotspots import at, call_path, finding, hottest
from opprofd.analysis.findings.evidence.process_stats import JobStats, ProcessStats
from opprofd.common.units import format_share
from opprofd.protos.v1.verdict_pb2 import Finding

_ADVICE = (
    "Keep values on the GPU and read them every few steps: .item(), .cpu(), print and `if tensor:` all wait."
)


def find(trainer: ProcessStats, job: JobStats) -> Finding | None:
    # With a busy GPU the host has to wait somewhere, and nothing is lost by it.
    if trainer.gpu_busy is None or 1 - trainer.gpu_busy < thresholds.GPU_SYNC_IDLE:
        return None
    share = trainer.steady(synchronising, thresholds.GPU_SYNC)
    spot = hottest(trainer.sites(Activity.GPU_SYNC, Activity.UNCLASSIFIED))
    how = "sampled"
    if share is None:
        traced = trainer.traced.traced
        waited_ns = sum(row.cpu.total_ns for row in traced.operators if _reads_result(row.name))
        share, how = waited_ns / max(traced.duration_ns, 1), "traced"
        spot = hottest(trainer.traced_sites(lambda call: call.cpu.total_ns * _reads_result(call.operator)))
    if share < thresholds.GPU_SYNC:
        return None
    evidence = [f"{how}; the GPU is idle {format_share(1 - trainer.gpu_busy)} of the time", call_path(spot)]
    message = f"the host waits for the GPU's results {format_share(share)} of the time{at(spot)}"
    return finding("gpu_sync", trainer, share, message, spot, evidence, _ADVICE)


def synchronising(one: ProcessStats) -> float:
    in_item = one.inside(lambda name: Mark.ITEM in meaning_of(OPERATOR, name).marks)
    return one.share(Activity.GPU_SYNC) + max(in_item, one.inside(_reads_result))


def _reads_result(operator: str) -> bool:
    return meaning_of(OPERATOR, operator).activity is Activity.GPU_SYNC
