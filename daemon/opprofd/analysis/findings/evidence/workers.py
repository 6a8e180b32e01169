"""Whom a trainer waits for when it waits on a queue: a worker process, or another of its threads."""

from collections import defaultdict
from typing import NamedTuple

from opprofd.analysis.classify.rules import WAITS, Activity
from opprofd.analysis.findings.evidence.hotspots import Hotspot, added, function_of, hottest, who
from opprofd.analysis.findings.evidence.process_stats import ProcessStats, Shares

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
    by_function: dict[tuple[str, str] | None, list[Worker]] = defaultdict(list)
    for process, name, sites in candidates:
        at_work = {site: share for site, share in sites.items() if site.path and site.activity not in idle}
        spot = hottest(at_work)
        if spot and spot.share >= _AT_WORK:
            by_function[function_of(spot.line)].append(Worker(process, name, spot))
    if not by_function:
        return None
    most = max(by_function.values(), key=lambda several: sum(one.spot.share for one in several))
    return max(most, key=lambda one: one.spot.share)
