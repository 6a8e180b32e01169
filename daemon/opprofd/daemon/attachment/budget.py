"""The one rule for the rates: the defaults, lowered only while the daemon's CPU budget is exceeded, workers first."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from statistics import median_low
from typing import NamedTuple

from opprofd.daemon.sources.base import Plan

_ONE_TRAINER_CORES = 0.10
_EXTRA_TRAINER_CORES = 0.04
_MOST_CORES = 0.35
# Until a process is measured. Dozens that all began at the default rates would starve the job.
_TYPICAL_TRAINER_CORES, _TYPICAL_WORKER_CORES = 0.02, 0.008
_START_SPREAD_S = 60


class Rate(NamedTuple):
    scale: float = 1
    """Of the default rates."""
    intervals: int = 1
    """How many of the attachment's intervals one window lasts. Each window costs a start of py-spy."""
    starts_late: bool = False
    """A new process is left alone at first, so that a brief one costs nothing."""

    @property
    def plan(self) -> Plan:
        default = Plan()
        return Plan(max(1, round(default.python_hz * self.scale)), round(default.native_hz * self.scale))


class Level(NamedTuple):
    trainers: Rate
    workers: Rate


_LEAST_FOR_WORKERS = Rate(1 / 15, 15, starts_late=True)
# A few fixed steps, so that the rate does not flutter and the report can name it.
LEVELS = [
    *(Level(Rate(), workers) for workers in (Rate(), Rate(0.6, 4), Rate(0.4, 6), Rate(0.2, 10))),
    *(Level(Rate(scale), _LEAST_FOR_WORKERS) for scale in (1, 0.8, 0.6, 0.4, 0.2, 2 / 15, 1 / 15)),
]


@dataclass
class _Consumer:
    is_trainer: bool
    adjustable: bool
    costs: deque[float]
    """The latest, in cores at the default rates. Their median overlooks a single cost, such as of new symbols."""

    def cores_at(self, level: Level) -> float:
        rate = level.trainers if self.is_trainer else level.workers
        return median_low(self.costs) * (rate.scale if self.adjustable else 1)


class Budget:
    """Each process reports what its last window cost, and is told the highest level at which all of them fit.

    Cost is taken to be proportional to the rate. It is not quite, so a change can take a few windows.
    """

    def __init__(self, cores: float | None = None, clock: Callable[[], float] = time.monotonic) -> None:
        self._cores = cores
        self._clock = clock
        self._lock = threading.Lock()
        self._consumers: dict[Hashable, _Consumer] = {}
        self._level: Level | None = None
        self._starts_cores, self._started_at_s = 0.0, clock()

    @property
    def cores(self) -> float:
        """Unless it was set, the budget grows with the number of trainers."""
        if self._cores is not None:
            return self._cores
        trainers = sum(consumer.is_trainer for consumer in list(self._consumers.values()))
        return min(_ONE_TRAINER_CORES + _EXTRA_TRAINER_CORES * max(trainers - 1, 0), _MOST_CORES)

    def expect(self, who: Hashable, *, is_trainer: bool) -> None:
        """It is about to be sampled."""
        typical = _TYPICAL_TRAINER_CORES if is_trainer else _TYPICAL_WORKER_CORES
        with self._lock:
            self._consumers.setdefault(who, _Consumer(is_trainer, True, deque([typical], 3)))
            self._level = None

    def spent(
        self, who: Hashable, cores: float, *, is_trainer: bool = False, rate: Rate | None = None
    ) -> None:
        """Without `rate`, the cost is one that sampling less would not lower."""
        with self._lock:
            costs = self._consumers[who].costs if who in self._consumers else deque(maxlen=3)
            costs.append(cores / rate.scale if rate else cores)
            self._consumers[who] = _Consumer(is_trainer, rate is not None, costs)
            self._level = None

    def spent_on_start(self, cpu_s: float) -> None:
        """Starting to sample costs the same at any rate. It counts, fading, for about a minute."""
        with self._lock:
            self._starts_cores = self._recent_starts_cores() + cpu_s / _START_SPREAD_S
            self._started_at_s, self._level = self._clock(), None

    def forget(self, who: Hashable) -> None:
        with self._lock:
            self._consumers.pop(who, None)
            self._level = None

    def rate(self, is_trainer: bool) -> Rate:
        with self._lock:
            self._level = self._level or next(filter(self._fits, LEVELS), LEVELS[-1])
            return self._level.trainers if is_trainer else self._level.workers

    def _recent_starts_cores(self) -> float:
        return self._starts_cores * math.exp((self._started_at_s - self._clock()) / _START_SPREAD_S)

    def _fits(self, level: Level) -> bool:
        starts = 0 if level.workers.starts_late else self._recent_starts_cores()
        return starts + sum(each.cores_at(level) for each in self._consumers.values()) <= self.cores
