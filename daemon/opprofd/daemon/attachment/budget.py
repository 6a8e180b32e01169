"""The one rule for the rates: the defaults, lowered only while the daemon's CPU budget is exceeded, workers first."""

import math
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

from opprofd.daemon.sources.base import Plan

_ONE_TRAINER_CORES = 0.10
_EXTRA_TRAINER_CORES = 0.04
_MOST_CORES = 0.35
# Until a process is measured. Dozens that all began at the default rates would starve the job.
_TYPICAL_TRAINER_CORES, _TYPICAL_WORKER_CORES = 0.02, 0.012
# Costs fade over this time. A job's imports, with their deep stacks and new symbols, are costly but soon over.
_AVERAGED_S = 30


class Rate(NamedTuple):
    scale: float = 1
    """Of a trainer's default rates."""
    window_s: int = 2
    """The least that one window lasts. Each window costs a start of py-spy."""
    starts_late: bool = False
    """A new process is left alone at first, so that a brief one costs nothing."""

    @property
    def plan(self) -> Plan:
        default = Plan()
        return Plan(max(1, round(default.python_hz * self.scale)), round(default.native_hz * self.scale))


class Level(NamedTuple):
    trainers: Rate
    workers: Rate


# Workers are alike and their samples are read together, so each needs fewer.
_USUAL_FOR_WORKERS = Rate(0.5)
_LEAST_FOR_WORKERS = Rate(1 / 15, 30, starts_late=True)
# A few fixed steps, so that the rate does not flutter and the report can name it.
LEVELS = [
    *(Level(Rate(), workers) for workers in (_USUAL_FOR_WORKERS, Rate(0.4, 8), Rate(0.3, 12), Rate(0.2, 20))),
    *(Level(Rate(scale), _LEAST_FOR_WORKERS) for scale in (1, 0.8, 0.6, 0.4, 0.2, 2 / 15, 1 / 15)),
]


@dataclass
class _Consumer:
    is_trainer: bool
    adjustable: bool
    cores: float
    """A moving average, at a scale of 1."""

    def cores_at(self, level: Level) -> float:
        rate = level.trainers if self.is_trainer else level.workers
        return self.cores * (rate.scale if self.adjustable else 1)


class Budget:
    """Each process reports what its last window cost, and is told the highest level at which all of them fit.

    Cost is taken to be proportional to the rate. It is not quite, so a change can take a minute.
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
            self._consumers.setdefault(who, _Consumer(is_trainer, True, typical))
            self._level = None

    def spent(
        self,
        who: Hashable,
        cores: float,
        seconds: float,
        *,
        is_trainer: bool = False,
        rate: Rate | None = None,
    ) -> None:
        """`cores` were used for `seconds`. Without `rate`, the cost is one that sampling less would not lower."""
        with self._lock:
            cores /= rate.scale if rate else 1
            if earlier := self._consumers.get(who):
                cores += (earlier.cores - cores) * math.exp(-seconds / _AVERAGED_S)
            self._consumers[who] = _Consumer(is_trainer, rate is not None, cores)
            self._level = None

    def spent_on_start(self, cpu_s: float) -> None:
        """Starting to sample costs the same at any rate, and still counts once the process has ended."""
        with self._lock:
            self._starts_cores = self._recent_starts_cores() + cpu_s / _AVERAGED_S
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
        return self._starts_cores * math.exp((self._started_at_s - self._clock()) / _AVERAGED_S)

    def _fits(self, level: Level) -> bool:
        starts = 0 if level.workers.starts_late else self._recent_starts_cores()
        return starts + sum(each.cores_at(level) for each in self._consumers.values()) <= self.cores
