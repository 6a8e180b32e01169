"""Another thread holds the GIL, and the training thread waits for it after every operator."""

from opprofd.analysis.classify.labels import PYTHON
from opprofd.analysis.classify.rules import WAITS, Activity
from opprofd.analysis.findings import thresholds
from opprofd.analysis.findings.evidence.hotspots import added, at, call_path, finding, hottest
from opprofd.analysis.findings.evidence.process_stats import JobStats, ProcessStats, Shares, ThreadKey
from opprofd.common.units import format_share
from opprofd.protos.v1.verdict_pb2 import Finding

_ADVICE = "Move this thread's work to a process of its own, or let it sleep between rounds."
_WITHOUT_GIL = (*WAITS, Activity.PROFILER)


def find(trainer: ProcessStats, job: JobStats) -> Finding | None:
    held = _held_by_others(trainer)
    if held < thresholds.GIL_HELD or (share := trainer.steady(_lost, thresholds.GIL_LOST)) is None:
        return None
    share = min(share, held)
    busy = _busy_threads(trainer)
    spot = hottest(added(busy.values())) or hottest(_holders(trainer))
    tid, name = max(busy, key=lambda thread: sum(busy[thread].values()), default=(0, ""))
    thread = f"thread {name or tid}" if name or tid else "another thread"
    message = f"{thread} holds the GIL{at(spot)}, and training waits {format_share(share)} of the time"
    evidence = [f"other threads hold the GIL {format_share(held)} of the time", call_path(spot)]
    if trainer.running is not None:
        evidence.insert(1, f"the training thread runs {format_share(trainer.running)} of the time")
    return finding("gil", trainer, share, message, spot, evidence, _ADVICE)


def _busy_threads(one: ProcessStats) -> dict[ThreadKey, Shares]:
    """The other Python threads' sites, scaled to the time for which each could have held the GIL."""
    busy = {}
    for (tid, name), sites in one.threads.items():
        awake = {site: share for site, share in sites.items() if site.activity not in _WITHOUT_GIL}
        load = sum(one.thread_load.get(tid, ()))
        if awake and load:
            scale = min(load / sum(awake.values()), 1.0)
            busy[tid, name] = {site: share * scale for site, share in awake.items()}
    return busy


def _holders(one: ProcessStats) -> Shares:
    held = one.gil(training=False) or {}
    return {site: share for site, share in held.items() if site.activity is not Activity.PROFILER}


def _held_by_others(one: ProcessStats) -> float:
    # The GIL is watched only now and then, so the threads' CPU time is asked too.
    interpreting = (one.operators or {}).get(PYTHON, 0.0) - (one.running or 0.0)
    by_cpu = min(sum(added(_busy_threads(one).values()).values()), interpreting)
    return min(max(sum(_holders(one).values()), by_cpu), 1.0)


def _lost(one: ProcessStats) -> float:
    if one.running is None or one.asleep is None:
        return _held_by_others(one) - one.share(*WAITS)
    return one.asleep - one.share(*WAITS, Activity.COLLECTIVE)
