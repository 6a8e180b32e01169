"""One CPU budget for the whole daemon, held by sampling less: workers first, trainers after."""

import threading
import time
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from opprofd.daemon.sources.base import Plan

_ONE_TRAINER_CORES = 0.10
_EXTRA_TRAINER_CORES = 0.04
_MOST_CORES = 0.35
# Starting to sample costs the same at any rate, so workers that come and go draw on a reserve instead.
_RESERVE_CPU_S = 5.0
_RESERVE_SHARE = 0.3
# At the full rate. Dozens of processes that all began at it would starve the job, and the daemon that slows them.
_LIKELY_TRAINER_CORES, _LIKELY_WORKER_CORES = 0.05, 0.03


class Rate(NamedTuple):
    plan: Plan
    intervals: int = 1
    """How many of the attachment's intervals one window lasts."""

    @property
    def scale(self) -> float:
        """Of the default rate of Python stacks."""
        return self.plan.python_hz / Plan().python_hz


def _rate(python_hz: float, native_hz: float, intervals: int = 1) -> Rate:
    return Rate(Plan(python_hz, native_hz), intervals)


# A few fixed steps, so that the rate does not flutter and the report can name it.
TRAINER_RATES = [_rate(hz, min(max(2 * hz, 20), 100)) for hz in (50, 40, 32, 25, 20, 14, 10, 7, 5, 3, 2, 1)]
WORKER_RATES = [
    _rate(50, 100),
    _rate(25, 50, 2),
    _rate(10, 20, 4),
    _rate(5, 10, 5),
    _rate(2, 5, 8),
    _rate(1, 2, 15),
]


@dataclass
class _Consumer:
    is_trainer: bool
    cores: float
    scale: float | None
    """At which `cores` was measured; None if the user fixed the rate."""
    is_guess: bool = False

    def cores_at(self, rate: Rate) -> float:
        return self.cores if self.scale is None else self.cores * rate.scale / self.scale


class Budget:
    """Each process reports what its last window cost, and is told the fastest rate at which all of them fit.

    Cost is taken to be proportional to the rate. It is not quite, so a step down can take a few windows.
    Until a process has reported, a guess stands in, which counts only against the largest default budget.
    """

    def __init__(self, cores: float | None = None) -> None:
        self._cores = cores
        self._lock = threading.Lock()
        self._consumers: dict[Hashable, _Consumer] = {}
        self._rates: tuple[Rate, Rate] | None = None
        self._reserve_full_at_s = 0.0

    @property
    def trainers(self) -> int:
        return sum(consumer.is_trainer for consumer in list(self._consumers.values()))

    @property
    def cores(self) -> float:
        """Unless it was set, the budget grows with the number of trainers."""
        if self._cores is not None:
            return self._cores
        return min(_ONE_TRAINER_CORES + _EXTRA_TRAINER_CORES * max(self.trainers - 1, 0), _MOST_CORES)

    def expect(self, who: Hashable, *, is_trainer: bool) -> None:
        """It is about to be sampled."""
        with self._lock:
            cores = _LIKELY_TRAINER_CORES if is_trainer else _LIKELY_WORKER_CORES
            self._consumers.setdefault(who, _Consumer(is_trainer, cores, scale=1, is_guess=True))
            self._rates = None

    def spent(
        self, who: Hashable, cores: float, *, is_trainer: bool = False, rate: Rate | None = None
    ) -> None:
        """Without `rate`, the cost is one that sampling less would not lower."""
        with self._lock:
            consumer = _Consumer(is_trainer, cores, rate.scale if rate else None)
            earlier = self._consumers.get(who)
            if earlier and not earlier.is_guess and earlier.scale == consumer.scale:
                consumer.cores = (cores + earlier.cores) / 2
            self._consumers[who] = consumer
            self._rates = None

    def spent_on_brief_worker(self, cpu_s: float) -> None:
        with self._lock:
            self._reserve_full_at_s = max(self._reserve_full_at_s, time.monotonic()) + self._refill_s(cpu_s)

    def affords_new_worker(self) -> bool:
        return self._reserve_full_at_s - time.monotonic() < self._refill_s(_RESERVE_CPU_S)

    def _refill_s(self, cpu_s: float) -> float:
        return cpu_s / (_RESERVE_SHARE * self.cores)

    def forget(self, who: Hashable) -> None:
        with self._lock:
            self._consumers.pop(who, None)
            self._rates = None

    def rate(self, is_trainer: bool) -> Rate:
        with self._lock:
            self._rates = self._rates or self._fit()
            return self._rates[0 if is_trainer else 1]

    def _fit(self) -> tuple[Rate, Rate]:
        allowed = self.cores
        consumers = self._consumers.values()
        choices = [(TRAINER_RATES[0], rate) for rate in WORKER_RATES[:-2]]
        choices += [
            (rate, WORKER_RATES[-3 if rate.plan.python_hz > 25 else -2]) for rate in TRAINER_RATES[1:5]
        ]
        choices += [(rate, WORKER_RATES[-1]) for rate in TRAINER_RATES[4:]]
        for trainer, worker in choices:
            costs = [(each.cores_at(trainer if each.is_trainer else worker), each) for each in consumers]
            measured = sum(cores for cores, each in costs if not each.is_guess)
            if measured <= allowed and sum(cores for cores, _ in costs) <= max(allowed, _MOST_CORES):
                return trainer, worker
        return choices[-1]
