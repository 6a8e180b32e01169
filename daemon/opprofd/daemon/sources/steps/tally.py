"""The counting of a chosen line, from its probes into its rows."""

from bisect import bisect_left
from collections.abc import Mapping
from itertools import pairwise

from opprofd.analysis.steps.counts import OPTIMIZER_STEP
from opprofd.common.units import MS, SECOND
from opprofd.daemon.sources.steps.choosing.evidence import MOST_OPTIMIZERS, Choice
from opprofd.daemon.sources.steps.hardware.probe import Probe, Site
from opprofd.daemon.sources.steps.series import Rows, Series

_QUIET_NS, _QUIET_STEPS = 1500 * MS, 3
# Steps this quick, once they prove regular, are spared the hits on the loop's line but for a check now and then.
_QUICK_STEP_NS = 20 * MS
_REGULAR_STEPS = 100
_CHECK_EVERY_NS = 10 * SECOND


class Tally:
    def __init__(
        self,
        choice: Choice,
        probes: Mapping[Site, Probe],
        rows: Rows,
        from_ns: int,
    ) -> None:
        """No step is to begin before `from_ns`."""
        self.choice = choice
        self.is_stale = False
        """The optimizer no longer runs as it did."""
        self._check_ns: int | None = None
        self._updates = self._lines = None
        if choice.optimizer:
            runs, start_ns = probes[choice.optimizer].times, probes[choice.optimizer].start_ns
            if choice.iteration and (earlier := bisect_left(runs, probes[choice.iteration].start_ns)):
                start_ns = runs[earlier - 1] - 1  # only the last of those can be placed in a step
            self._updates = Series(
                rows, choice.optimizer, max(start_ns, from_ns), OPTIMIZER_STEP, bool(choice.line)
            )
        if choice.line:
            self._lines = Series(rows, choice.line, max(probes[choice.line].start_ns, from_ns))
        self._series = list(filter(None, (self._lines, self._updates)))

    @property
    def quiet_since_ns(self) -> int:
        return self._series[0].quiet_since_ns

    @property
    def last_end_ns(self) -> int:
        return max(series.last_end_ns for series in self._series)

    def is_quiet(self, now_ns: int) -> bool:
        return now_ns - self.quiet_since_ns > max(_QUIET_NS, _QUIET_STEPS * self._series[0].longest_ns)

    def sites(self, now_ns: int) -> list[Site]:
        """Those that have to be watched now."""
        spared = self._check_ns is not None and now_ns < self._check_ns
        return self.choice._replace(iteration=None).sites if spared else self.choice.sites

    def advance(self, probes: Mapping[Site, Probe]) -> None:
        optimizer, iteration, line = (probes.get(site) if site else None for site in self.choice)
        if self._lines and line:
            self._lines.add_every(line.times, 1, line.end_ns)
        updates = self._updates
        if not (updates and optimizer):
            return
        if self.choice.iteration is None:
            updates.add_every(optimizer.times, 1, optimizer.end_ns)
        elif self._check_ns is not None:
            if iteration and iteration.start_ns >= self._check_ns:
                self._check(optimizer, iteration, updates.runs_per_step)
            if not self.is_stale:
                updates.add_every(optimizer.times, updates.runs_per_step, optimizer.end_ns)
        elif iteration:
            until_ns = min(optimizer.end_ns, iteration.end_ns)
            updates.add_grouped(optimizer.times, iteration.times, until_ns)
            if updates.alike >= _REGULAR_STEPS and updates.usual_ns < _QUICK_STEP_NS:
                self._check_ns = until_ns + _CHECK_EVERY_NS
            elif iteration.freed:
                updates.add_last(optimizer.times)

    def _check(self, optimizer: Probe, iteration: Probe, runs_per_step: int) -> None:
        runs, until_ns = optimizer.times, min(optimizer.end_ns, iteration.end_ns)
        places = [bisect_left(runs, mark) for mark in iteration.times if mark <= until_ns]
        sizes = sorted(after - before for before, after in pairwise(places) if after > before)
        if len(sizes) >= _QUIET_STEPS:
            self.is_stale = sizes[len(sizes) // 2] != runs_per_step
            self._check_ns = until_ns + _CHECK_EVERY_NS
        else:
            self.is_stale = (
                len(runs) - bisect_left(runs, iteration.start_ns) > (_QUIET_STEPS + 2) * MOST_OPTIMIZERS
            )
