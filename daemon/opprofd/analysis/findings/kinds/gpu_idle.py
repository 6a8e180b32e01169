"""The GPU has nothing to do, because the host does not feed it fast enough."""

from opprofd.analysis.classify.rules import Activity
from opprofd.analysis.findings import thresholds
from opprofd.analysis.findings.evidence.hotspots import at, call_path, finding, hottest
from opprofd.analysis.findings.evidence.process_stats import JobStats, ProcessStats
from opprofd.common.units import format_ms, format_share
from opprofd.protos.v1.verdict_pb2 import Finding

_ADVICE = "Give it more work for each launch (larger batches, torch.compile, CUDA graphs), or shorten the host's part."


def find(trainer: ProcessStats, job: JobStats) -> Finding | None:
    if trainer.gpu_busy is None or trainer.share(Activity.COMPILE) > thresholds.GPU_IDLE / 2:
        return None
    traced = trainer.traced.traced
    if trainer.gpus:
        share = trainer.steady(lambda one: 1 - (one.gpu_busy or 0), thresholds.GPU_IDLE)
        evidence = [f"NVML saw a kernel running {format_share(trainer.gpu_busy)} of the time"]
    else:
        share = 1 - trainer.gpu_busy
        busy, idle = (format_ms(ns / 1e6) for ns in (traced.gpu_time.busy_ns, traced.gpu_time.idle_ns))
        evidence = [f"traced: busy for {busy}, idle for {idle}; tracing itself slows the host"]
        if costliest := max(traced.operators, key=lambda row: row.self_ns, default=None):
            evidence.append(f"the host's costliest operator is {costliest.name}")
    if share is None or share < thresholds.GPU_IDLE:
        return None
    on_host = {site: part for site, part in trainer.training.items() if not site.in_engine}
    spot = hottest(on_host or trainer.traced_sites(lambda call: call.self_ns))
    message = f"the GPU is idle {format_share(share)} of the time"
    message += f", while the host is mostly{at(spot)}" if at(spot) else ""
    return finding("gpu_idle", trainer, share, message, spot, [*evidence, call_path(spot)], _ADVICE)


def explain(idle: Finding, cause: Finding) -> None:
    """Another finding says better than the host's busiest line why the GPU waits."""
    idle.message = f"the GPU is idle {format_share(idle.share)} of the time: {cause.message}"
    idle.function, idle.file, idle.line, idle.advice = cause.function, cause.file, cause.line, cause.advice
    del idle.evidence[1:]
