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
# At the full pace. Dozens of processes that all began at it would starve the job, and the daemon that slows them.
_LIKELY_TRAINER_CORES, _LIKELY_WORKER_CORES = 0.05, 0.03


class Pace(NamedTuple):
    plan: Plan
    intervals: int = 1
    """How many of the attachment's intervals one window lasts."""

    @property
    def scale(self) -> float:
        """Of the default rate of Python stacks."""
        return self.plan.python_hz / Plan().python_hz


def _pace(python_hz: float, native_hz: float, intervals: int = 1) -> Pace:
    return Pace(Plan(python_hz, native_hz), intervals)


# A few fixed steps, so that the rate does not flutter and the report can name it.
TRAINER_PACES = [_pace(hz, min(max(2 * hz, 20), 100)) for hz in (50, 40, 32, 25, 20, 14, 10, 7, 5, 3, 2, 1)]
WORKER_PACES = [
    _pace(50, 100),
    _pace(25, 50, 2),
    _pace(10, 20, 4),
    _pace(5, 10, 5),
    _pace(2, 5, 8),
    _pace(1, 2, 15),
]


@dataclass
class _Spender:
    is_trainer: bool
    cores: float
    scale: float | None
    """At which `cores` was measured; None if the user fixed the rate."""
    is_guess: bool = False

    def cores_at(self, pace: Pace) -> float:
        return self.cores if self.scale is None else self.cores * pace.scale / self.scale


class Budget:
    """Each process reports what its last window cost, and is told the fastest pace at which all of them fit.

    Cost is taken to be proportional to the rate. It is not quite, so a step down can take a few windows.
    Until a process has reported, a guess stands in, which counts only against the largest default budget.
    """

    def __init__(self, cores: float | None = None) -> None:
        self._cores = cores
        self._lock = threading.Lock()
        self._spenders: dict[Hashable, _Spender] = {}
        self._paces: tuple[Pace, Pace] | None = None
        self._reserve_full_at_s = 0.0

    @property
    def trainers(self) -> int:
        return sum(spender.is_trainer for spender in list(self._spenders.values()))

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
            self._spenders.setdefault(who, _Spender(is_trainer, cores, scale=1, is_guess=True))
            self._paces = None

    def spent(
        self, who: Hashable, cores: float, *, is_trainer: bool = False, pace: Pace | None = None
    ) -> None:
        """Without `pace`, the cost is one that sampling less would not lower."""
        with self._lock:
            spender = _Spender(is_trainer, cores, pace.scale if pace else None)
            earlier = self._spenders.get(who)
            if earlier and not earlier.is_guess and earlier.scale == spender.scale:
                spender.cores = (cores + earlier.cores) / 2
            self._spenders[who] = spender
            self._paces = None

    def spent_on_brief_worker(self, cpu_s: float) -> None:
        with self._lock:
            self._reserve_full_at_s = max(self._reserve_full_at_s, time.monotonic()) + self._refill_s(cpu_s)

    def affords_new_worker(self) -> bool:
        return self._reserve_full_at_s - time.monotonic() < self._refill_s(_RESERVE_CPU_S)

    def _refill_s(self, cpu_s: float) -> float:
        return cpu_s / (_RESERVE_SHARE * self.cores)

    def forget(self, who: Hashable) -> None:
        with self._lock:
            self._spenders.pop(who, None)
            self._paces = None

    def pace(self, is_trainer: bool) -> Pace:
        with self._lock:
            self._paces = self._paces or self._fit()
            return self._paces[0 if is_trainer else 1]

    def _fit(self) -> tuple[Pace, Pace]:
        allowed = self.cores
        spenders = self._spenders.values()
        choices = [(TRAINER_PACES[0], pace) for pace in WORKER_PACES[:-2]]
        choices += [
            (pace, WORKER_PACES[-3 if pace.plan.python_hz > 25 else -2]) for pace in TRAINER_PACES[1:5]
        ]
        choices += [(pace, WORKER_PACES[-1]) for pace in TRAINER_PACES[4:]]
        for trainer, worker in choices:
            costs = [(each.cores_at(trainer if each.is_trainer else worker), each) for each in spenders]
            measured = sum(cores for cores, each in costs if not each.is_guess)
            if measured <= allowed and sum(cores for cores, _ in costs) <= max(allowed, _MOST_CORES):
                return trainer, worker
        return choices[-1]
