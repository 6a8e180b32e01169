"""Counting the line that --step names, on whichever threads run it."""

from array import array
from heapq import merge

from opprofd.common.errors import OpprofdError
from opprofd.common.settings import StepPlace
from opprofd.common.units import MS, SECOND
from opprofd.daemon.sources.base import degraded, off
from opprofd.daemon.sources.steps.functions import Site
from opprofd.daemon.sources.steps.places import PlaceFinder
from opprofd.daemon.sources.steps.probe import HOT_FOR_NS, MOST_HZ, Probe
from opprofd.daemon.sources.steps.series import Series
from opprofd.daemon.sources.steps.watching import Job, WatchingCounter
from opprofd.daemon.targets.target import Target

_MOST_THREADS = 16
_SOONEST_RETRY_NS, _LATEST_RETRY_NS = 100 * MS, 5 * SECOND
_GRACE_NS = 20 * SECOND
_TOO_HOT = off(
    f"--step: the line runs more than {MOST_HZ} times a second, and counting it would slow the job",
    "name a line of an outer loop",
)
_SILENT = degraded("--step: the line has not run twice", "name a line that runs once in each step")


class NamedCounter(WatchingCounter):
    def __init__(self, target: Target, place: StepPlace) -> None:
        super().__init__(target)
        self._place = place
        self._finder: PlaceFinder | None = None
        self._site: Site | None = None
        self._probes: dict[int, Probe] = {}
        self._series: Series | None = None
        self._retry_ns = self._began_ns = 0
        self._has_counted = self._is_last = False

    def _work(self, job: Job, now_ns: int) -> int:
        self._began_ns = self._began_ns or now_ns
        self._catch_up(job, last=False)
        if self._site is None and now_ns >= self._retry_ns:
            self._site = self._find(job)
            pause_ns = min(max((now_ns - self._began_ns) // 5, _SOONEST_RETRY_NS), _LATEST_RETRY_NS)
            self._retry_ns = now_ns + pause_ns
        if self._site is None:
            return min(self._retry_ns - now_ns, SECOND)
        self._watch_threads(job, self._site, now_ns)
        return min((probe.wait_ns for probe in self._probes.values()), default=SECOND)

    def _find(self, job: Job) -> Site | None:
        self._finder = self._finder or PlaceFinder(self._place, job.modules, job.functions)
        states = list(job.interpreter.threads().values())[-_MOST_THREADS:]
        try:
            return self._finder.find(
                frame.code for state in states for frame in job.interpreter.frames(state)
            )
        except OpprofdError as error:
            # It is no fault that code which was counted has gone, or that a young job has yet to load it.
            stat = self._target.stat()
            if (
                stat
                and not stat.ended
                and not self._has_counted
                and (stat.age_ns() > _GRACE_NS or self._is_last)
            ):
                self._problem = off(*error.args)
            return None

    def _watch_threads(self, job: Job, site: Site, now_ns: int) -> None:
        threads = sorted(job.interpreter.threads(), key=lambda tid: tid != self._target.leading_tid)[
            :_MOST_THREADS
        ]
        for tid in self._probes.keys() - threads:
            self._probes.pop(tid).close()
        for tid in threads:
            if tid not in self._probes and (probe := self._arm(job, tid, site)):
                self._probes[tid] = probe
        if self._probes and self._series is None:
            self._series, self._problem = Series(self._row(site), now_ns), None
        elif not self._probes:
            self._reset()

    def _catch_up(self, job: Job, last: bool) -> None:
        if last and self._site is None and not job.is_gone():
            self._is_last = True
            self._find(job)
        probes, series = self._probes.values(), self._series
        if series is None or not probes:
            return
        for probe in probes:
            probe.poll()
        if hot := [probe for probe in probes if probe.hot]:
            self._problem, self._retry_ns = _TOO_HOT, hot[0].end_ns + HOT_FOR_NS
        else:
            until_ns = min(probe.end_ns for probe in probes)
            series.add_every(array("q", merge(*(probe.times for probe in probes))), 1, until_ns)
            for probe in probes:
                probe.forget_before(series.quiet_since_ns)
            self._has_counted |= bool(series.longest_ns)
            if self._has_counted and self._problem is _SILENT:
                self._problem = None
            elif not self._has_counted and (last or until_ns - self._began_ns > _GRACE_NS):
                self._problem = _SILENT
        if any(probe.ended for probe in probes):
            self._reset()

    def _reset(self) -> None:
        for probe in self._probes.values():
            probe.close()
        if self._series is not None:
            self._series.row.retired = True
        self._probes, self._series, self._site, self._finder = {}, None, None, None
