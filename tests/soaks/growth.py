"""Reading what a process holds, and judging whether that grows."""

import os
from collections import defaultdict
from statistics import median
from typing import NamedTuple

from opprofd.daemon.linux import procfs

MB = 10**6


def holdings(pid):
    """Memory is the anonymous part: the kernel drops and rereads mapped files as it likes."""
    status = procfs.read_status(pid)
    return {
        "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
        "threads": status.number("Threads"),
        "mappings": procfs.read_bytes(f"/proc/{pid}/maps").count(b"\n"),
        "memory, MB": status.number("RssAnon") * 1024 / MB,
    }


class Trend(NamedTuple):
    name: str
    quarters: list[float]
    allowed: float

    @property
    def growth(self):
        """The first quarter is left out: caches fill and libraries load in it."""
        return self.quarters[3] - self.quarters[1]

    @property
    def is_flat(self):
        return self.growth <= self.allowed

    def __str__(self):
        levels = "".join(f"{round(level, 2):>10g}" for level in self.quarters)
        verdict = "flat" if self.is_flat else "GROWS"
        return f"{self.name:28}{levels}{round(self.growth, 2):>+10g}{self.allowed:>10g}  {verdict}"


class Readings:
    def __init__(self):
        self._series = defaultdict(list)

    def add(self, owner, figures):
        for name, value in figures.items():
            self._series[f"{owner}: {name}"].append(value)

    def latest(self):
        return "; ".join(f"{name} {round(values[-1], 1):g}" for name, values in self._series.items())

    def trends(self, allowed):
        """Each figure's median in each quarter of the run. A figure that `allowed` does not name may not grow."""
        assert allowed.keys() <= self._series.keys(), allowed.keys() - self._series.keys()
        return [
            Trend(name, [median(part) for part in _quarters(values)], allowed.get(name, 0))
            for name, values in self._series.items()
        ]


def _quarters(values):
    return [values[len(values) * n // 4 : len(values) * (n + 1) // 4] for n in range(4)]


def require_flat(trends):
    print(f"{'median in each quarter':28}{1:10}{2:10}{3:10}{4:10}{'2 to 4':>10}{'allowed':>10}")
    print(*trends, sep="\n", flush=True)
    growing = [trend.name for trend in trends if not trend.is_flat]
    assert not growing, f"these grow: {'; '.join(growing)}"
