"""Whom a trainer waits for when it waits on a queue: a worker process, or another of its threads."""

from typing import NamedTuple

from opprofd.analysis.classify.rules import WAITS, Activity
from opprofd.analysis.findings.evidence.hotspots import Hotspot, added, function_of, hottest, who
from opprofd.analysis.findings.evidence.process_stats import ProcessStats, Shares
from opprofd.common.grouping import group_by

_MOST_WORKERS = 8
_AT_WORK = 0.1


class Worker(NamedTuple):
    process: ProcessStats
    name: str
    spot: Hotspot


def busiest_worker(
    trainer: ProcessStats, helpers: list[ProcessStats], *, stuck: bool = False
) -> Worker | None:
    """With `stuck`, one that waits in turn counts too, if none is doing anything else."""
    workers = sorted(helpers, key=lambda one: -one.duration_ns)[:_MOST_WORKERS]
    in_workers = [(one, who(one), added([one.training, *one.threads.values()])) for one in workers]
    in_threads = [(trainer, f"thread {name or tid}", sites) for (tid, name), sites in trainer.threads.items()]
    at_work = _busiest(in_workers, WAITS) or _busiest(in_threads, WAITS)
    return at_work or (_busiest(in_workers, ()) if stuck else None)


def _busiest(candidates: list[tuple[ProcessStats, str, Shares]], idle: tuple[Activity, ...]) -> Worker | None:
    workers = []
    for process, name, sites in candidates:
        spot = hottest(
            {site: share for site, share in sites.items() if site.path and site.activity not in idle}
        )
        if spot and spot.share >= _AT_WORK:
            workers.append(Worker(process, name, spot))
    by_function = group_by(workers, lambda one: function_of(one.spot.line)).values()
    most = max(by_function, key=lambda several: sum(one.spot.share for one in several), default=[])
    return max(most, key=lambda one: one.spot.share, default=None)
