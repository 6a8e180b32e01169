"""Finding the training thread's step with no help from the user, and counting it.

The thread's frames are read only until a line is chosen, and again while that line is quiet.
"""

import time

from opprofd.common.units import MS, SECOND
from opprofd.daemon.sources.base import off
from opprofd.daemon.sources.steps.choice import Choice, Chooser, Evidence
from opprofd.daemon.sources.steps.functions import Site
from opprofd.daemon.sources.steps.places import find_optimizer
from opprofd.daemon.sources.steps.probe import HOT_FOR_NS, MOST_HZ, Probe
from opprofd.daemon.sources.steps.survey import Survey
from opprofd.daemon.sources.steps.tally import Tally
from opprofd.daemon.sources.steps.watching import Job, WatchingCounter
from opprofd.daemon.targets.target import Target

_REGISTERS = 4
_LOOK_NS, _SLOWEST_LOOK_NS = 30 * MS, 500 * MS
_LOOKS_PER_AGE = 50
_IDLE_LOOK_NS = 100 * MS
_LOOKS_PER_CHOICE = 8
_MOST_WAKES = 40
_SECOND_LOOK_NS = 6 * SECOND
_GIVEN_UP_NS = 10 * SECOND
_TOO_HOT = off(
    f"the optimizer runs more than {MOST_HZ} times a second, and counting it would slow the job",
    "name a line of an outer loop with --step",
)


class LoopCounter(WatchingCounter):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._probes: dict[Site, Probe] = {}
        self._tally: Tally | None = None
        self._counted_until_ns = 0
        self._reset()

    def wake_fd(self) -> int | None:
        """An optimizer is seldom sampled, so its first few runs wake us to see who calls it."""
        probe = self._probes.get(self._optimizer) if self._optimizer else None
        return probe.fd if probe and not probe.ended and self._looking_since_ns and self._wakes else None

    def _reset(self) -> None:
        self._drop_tally()
        for probe in self._probes.values():
            probe.close()
        self._probes = {}
        self._tid = self._thread_state = 0
        self._survey: Survey | None = None
        self._hot: dict[Site, int] = {}
        self._optimizer: Site | None = None
        self._has_jax = False
        self._optimizer_ran_ns = self._next_modules_ns = 0
        self._looking_since_ns = self._look_until_ns = self._due_ns = self._chosen_ns = 0
        self._looks = self._wakes = 0

    def _work(self, job: Job, now_ns: int) -> int:
        if self._tid != self._target.leading_tid and self._is_idle(now_ns):
            self._reset()
            self._tid = self._target.leading_tid
        survey = self._survey = self._survey or Survey(job.functions)
        if self._looking_since_ns:
            is_early = now_ns < self._due_ns
            self._look(job, survey, now_ns, is_early)
            if is_early:
                self._wakes = max(self._wakes - 1, 0)
                return self._due_ns - now_ns
        self._looks += 1
        gap_ns = self._look_gap_ns(survey, now_ns)
        if (
            not self._looking_since_ns
            or (self._looks - 1) % max(_LOOKS_PER_CHOICE * _LOOK_NS // gap_ns, 1) == 0
        ):
            self._review(job, now_ns, hurry=False)
        wait_ns = min((probe.wait_ns for probe in self._probes.values()), default=SECOND)
        wait_ns = min(wait_ns, gap_ns) if self._looking_since_ns else wait_ns
        self._due_ns = now_ns + wait_ns
        return wait_ns

    def _catch_up(self, job: Job, last: bool) -> None:
        if self._survey is not None:
            self._review(job, time.monotonic_ns(), hurry=last)

    def _is_idle(self, now_ns: int) -> bool:
        return self._tally is None or self._tally.is_quiet(now_ns)

    def _look_gap_ns(self, survey: Survey, now_ns: int) -> int:
        """Ever more seldom, while nothing comes of it."""
        shortest_ns = _LOOK_NS if survey.in_loop and self._tally is None else _IDLE_LOOK_NS
        age_ns = now_ns - max(self._looking_since_ns or now_ns, survey.began_ns)
        return min(max(age_ns // _LOOKS_PER_AGE, shortest_ns), _SLOWEST_LOOK_NS)

    def _look(self, job: Job, survey: Survey, now_ns: int, woken: bool) -> None:
        frames = job.interpreter.frames(self._thread_state)
        if not frames and not woken:
            self._thread_state = job.interpreter.threads().get(self._tid, 0)
            frames = job.interpreter.frames(self._thread_state)
        survey.add(frames, now_ns, self._optimizer.code if self._optimizer else None, woken)

    def _review(self, job: Job, now_ns: int, hurry: bool) -> None:
        """Reads the probes, chooses if there is need, and moves the probes to where they are wanted."""
        assert self._survey is not None
        self._read_probes(now_ns)
        tally = self._tally
        if tally is not None:
            tally.advance(self._probes)
        candidates = [self._optimizer] if self._optimizer else []
        if self._is_idle(now_ns) or now_ns < self._look_until_ns:
            if not self._looking_since_ns:
                self._looking_since_ns, self._looks, self._wakes = now_ns, 0, _MOST_WAKES
            candidates = self._choose(job, self._survey, now_ns, hurry)
        else:
            self._looking_since_ns = 0
        self._move_probes(job, candidates, now_ns)

    def _read_probes(self, now_ns: int) -> None:
        self._hot = {site: until_ns for site, until_ns in self._hot.items() if now_ns < until_ns}
        for site, probe in self._probes.items():
            probe.poll()
            if probe.hot:
                self._hot[site] = now_ns + HOT_FOR_NS
                if self._tally and site in self._tally.choice:
                    self._drop_tally()
            if site == self._optimizer and probe.times:
                if (
                    self._optimizer_ran_ns < self._chosen_ns
                    and self._tally
                    and not self._tally.choice.optimizer
                ):
                    self._look_until_ns = now_ns + _SECOND_LOOK_NS if probe.times[-1] > self._chosen_ns else 0
                self._optimizer_ran_ns = probe.times[-1]

    def _choose(self, job: Job, survey: Survey, now_ns: int, hurry: bool) -> list[Site]:
        if self._optimizer is None and now_ns >= self._next_modules_ns:
            loaded = job.modules.loaded()
            self._optimizer = find_optimizer(
                job.modules, loaded, job.functions, self._target.process.framework
            )
            self._has_jax = "jax" in loaded
            self._next_modules_ns = now_ns + min((now_ns - self._looking_since_ns) // 8, _GIVEN_UP_NS)
        if self._tally is not None and survey.began_ns > self._chosen_ns:  # its loop has ended
            self._drop_tally()
        hurry |= any(probe.freed for probe in self._probes.values())
        chooser = Chooser(
            Evidence(
                survey, self._probes, set(self._hot), self._optimizer, self._optimizer_ran_ns, self._has_jax,
                now_ns, hurry, has_choice=self._tally is not None,
            )
        )  # fmt: skip
        choice = chooser.choice
        if choice and all(site in self._probes for site in choice.sites) and self._is_better(choice, now_ns):
            self._adopt(choice)
            self._chosen_ns, self._look_until_ns = now_ns, 0
        return chooser.candidates

    def _is_better(self, new: Choice, now_ns: int) -> bool:
        if self._tally is None:
            return True
        old = self._tally.choice
        if new.optimizer:
            return (
                not old.optimizer
                or new.iteration not in (None, old.iteration)
                or bool(new.line and not old.line)
            )
        return new != old and not old.optimizer and now_ns - self._tally.quiet_since_ns > _GIVEN_UP_NS

    def _adopt(self, choice: Choice) -> None:
        self._drop_tally()
        self._tally, self._problem = Tally(choice, self._probes, self._row, self._counted_until_ns - 1), None
        self._tally.advance(self._probes)

    def _drop_tally(self) -> None:
        if self._tally is not None:
            self._counted_until_ns = max(self._counted_until_ns, self._tally.last_end_ns)
            self._tally.retire()
            self._tally = None

    def _move_probes(self, job: Job, candidates: list[Site], now_ns: int) -> None:
        ended = {site: probe for site, probe in self._probes.items() if probe.ended}
        tally = self._tally
        if self._optimizer in ended and ended[self._optimizer].freed:
            self._optimizer = None
        chosen = tally.sites(now_ns) if tally else []
        wanted = [site for site in dict.fromkeys(chosen + candidates) if site not in self._hot][:_REGISTERS]
        for site in [site for site in self._probes if site in ended or site not in wanted]:
            self._probes.pop(site).close()
        self._problem = _TOO_HOT if self._optimizer in self._hot else None
        for site in wanted:
            if site not in self._probes and (
                probe := self._arm(job, self._tid, site, site == self._optimizer)
            ):
                self._probes[site] = probe
        if tally is None:
            return
        if tally.is_stale or not all(site in self._probes for site in chosen):
            self._drop_tally()
        elif ended.keys() & chosen:  # we were late, and what was missed is no step
            self._drop_tally()
            if all(site in self._probes for site in tally.choice.sites):
                self._counted_until_ns = now_ns
                self._adopt(tally.choice)
        else:
            self._problem = None
