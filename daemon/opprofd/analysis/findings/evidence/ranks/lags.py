"""Finding the rank that the others wait for: the one with the most time of its own, on its host or its GPU."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from opprofd.analysis.breakdown import activities
from opprofd.analysis.breakdown.gpu_load import KEPT_BUSY, uses_gpu
from opprofd.analysis.findings import thresholds
from opprofd.analysis.findings.evidence.process_stats import ProcessStats
from opprofd.analysis.findings.evidence.ranks.waits import (
    device_shares,
    in_traced_collectives,
    is_trace_file,
    only_waits,
    own_rows,
    waiting,
    waits_of,
)
from opprofd.analysis.window import mean
from opprofd.common.units import MS, ratio
from opprofd.protos.v1.gpu_pb2 import Gpu


class SeenIn(Enum):
    HOST = auto()
    KERNELS = auto()
    IDLE_GPU = auto()
    SM_LOAD = auto()


class Lag(NamedTuple):
    late: ProcessStats
    early: ProcessStats
    """A typical one of the others."""
    share: float
    """Of the time, for which that one waits."""
    step_ms: float | None
    """A whole step."""
    seen_in: SeenIn
    sm_loads: tuple[float, ...] = ()


class Loads:
    """NVML's figures for each rank's own GPU. Ranks often hold a stray context on another's, such as cuda:0."""

    def __init__(self, peers: Sequence[ProcessStats]) -> None:
        self._taken = {one.gpus[0].uuid for one in peers if len(one.gpus) == 1}

    def busy(self, one: ProcessStats) -> float | None:
        loads = (mean(gpu.utilization) for gpu in self._own(one))
        return max((load for load in loads if load is not None), default=one.gpu_busy)

    def sm(self, one: ProcessStats) -> float:
        """0 where NVML does not give it."""
        rows = (row for gpu in self._own(one) for row in gpu.gpm if row.name == "sm_busy")
        return max((mean(row.value) or 0 for row in rows), default=0)

    def _own(self, one: ProcessStats) -> list[Gpu]:
        return [gpu for gpu in one.gpus if gpu.uuid not in self._taken] or one.gpus


def largest_lag(peers: Sequence[ProcessStats]) -> Lag | None:
    sampled = [one for one in peers if one.phases and one.duration_ns >= thresholds.LEAST_OBSERVED_NS]
    traced = [one for one in peers if device_shares(one)]
    files = [one for one in peers if is_trace_file(one) and not uses_gpu(one.traced)]
    on_gpus = (_on_gpus, traced) if len(traced) > 1 else (_by_sm_load, sampled)
    measures = (_on_hosts, sampled), on_gpus, (_in_gloo_traces, files)
    lags = (measure(ranks) for measure, ranks in measures if len(ranks) > 1)
    large = (lag for lag in lags if lag and lag.share >= thresholds.LOST_TIME)
    return max(large, key=lambda lag: lag.share, default=None)


def _odd_one(
    peers: list[ProcessStats], own: Callable[[ProcessStats], float]
) -> tuple[ProcessStats, ProcessStats]:
    """The rank with the most, and the median of the rest."""
    late, *others = sorted(peers, key=own, reverse=True)
    return late, others[len(others) // 2]


def _is_steady(
    lead: Callable[[ProcessStats, ProcessStats], float], late: ProcessStats, early: ProcessStats
) -> bool:
    thirds = map(lead, late.thirds, early.thirds)
    least = thresholds.LOST_TIME
    return lead(late, early) >= least and all(third >= least * thresholds.STEADY for third in thirds)


def _on_hosts(peers: list[ProcessStats]) -> Lag | None:
    are_apart = len({one.host for one in peers}) > 1

    def own(one: ProcessStats) -> float:
        # On one host a wait for a core falls on any rank by chance, and a thread that spins for a GPU has it too.
        counts_core = are_apart and not uses_gpu(one.window)
        return own_rows(one).share + counts_core * one.rows.doing(activities.CORE).share

    def lead(late: ProcessStats, early: ProcessStats) -> float:
        return min(ratio(own(late) - own(early), own(late) + waiting(late)), waits_of(early).weight)

    late, early = _odd_one(peers, own)
    if not _is_steady(lead, late, early) or only_waits(early):
        return None
    share = max(waiting(early) - waiting(late), own(late) - own(early))
    if uses_gpu(late.window):  # a host costs only as much as its GPU then sits out
        never_waits = waits_of(late).weight < thresholds.LOST_TIME * thresholds.STEADY
        busy = Loads(peers).busy(late)
        share = min(share, float(never_waits) if busy is None else 1 - busy)
    return Lag(late, early, share, early.ms_a_step(), SeenIn.HOST)


def _in_gloo_traces(peers: list[ProcessStats]) -> Lag | None:
    late, early = _odd_one(peers, lambda one: -in_traced_collectives(one))
    share = in_traced_collectives(early) - in_traced_collectives(late)
    return Lag(late, early, share, early.ms_a_step(), SeenIn.HOST)


def _on_gpus(peers: list[ProcessStats]) -> Lag | None:
    """Our own tracing slows a host and makes other ranks wait, so in a live job only computing is compared."""
    shares = {one: own for one in peers if (own := device_shares(one))}
    in_steps = all(own.step_ns for own in shares.values())
    steps = {one: own.step_ns if in_steps and own.step_ns else 1 for one, own in shares.items()}
    work = {one: (own.compute + own.idle * is_trace_file(one)) * steps[one] for one, own in shares.items()}
    late, early = _odd_one(peers, work.__getitem__)
    step = max(min(steps[late], steps[early]), work[late])
    lead = min(work[late] - work[early], (shares[early].exposed + shares[early].idle) * steps[early])
    computes = shares[late].compute * steps[late] - shares[early].compute * steps[early]
    seen_in = SeenIn.KERNELS if 2 * computes >= lead else SeenIn.IDLE_GPU
    return Lag(late, early, ratio(lead, step), step / MS if in_steps else None, seen_in)


def _by_sm_load(peers: list[ProcessStats]) -> Lag | None:
    """A collective that waits counts as busy, but holds few of a GPU's multiprocessors."""
    loads = Loads(peers)
    peers = [one for one in peers if loads.sm(one) and (loads.busy(one) or 0) >= KEPT_BUSY]
    if len(peers) < 2:
        return None

    def lead(late: ProcessStats, early: ProcessStats) -> float:
        return loads.sm(late) - loads.sm(early)

    late, early = _odd_one(peers, loads.sm)
    lag = Lag(
        late, early, lead(late, early), early.ms_a_step(), SeenIn.SM_LOAD, (loads.sm(late), loads.sm(early))
    )
    return lag if _is_steady(lead, late, early) else None
