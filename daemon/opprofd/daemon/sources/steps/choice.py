"""Choosing the line whose runs are the steps, from the survey and from what the candidates have counted.

Until the evidence is there, nothing is chosen. That loses no step, since the candidates are counting.
"""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from opprofd.analysis.classify.rules import Phase
from opprofd.analysis.classify.user_code import is_package_file
from opprofd.common.units import MS, SECOND
from opprofd.daemon.sources.steps.functions import Function, Loop, Site
from opprofd.daemon.sources.steps.probe import Probe
from opprofd.daemon.sources.steps.survey import Sample, Survey

MOST_OPTIMIZERS = 8
"""In one step."""

_ENOUGH_UPDATES = 12
_LEAST_UPDATE_SHARE = 0.1
_LEAST_ROLLOUT_SHARE = 0.15
_LONGEST_ROUND_NS = 60 * SECOND
# How long to wait for better evidence.
_BRIEFLY_NS, _A_WHILE_NS, _LONG_NS, _FOR_TRAINING_NS = 1500 * MS, 3 * SECOND, 6 * SECOND, 20 * SECOND

_TRAINING = re.compile(r"backward|zero_grad|clear_grad|fit|optim(izer)?|Trainer|(\w+_)?train(ing)?(_\w+)?")
_OPTIMIZERS = re.compile(r"(\w+_)?opt(im(izer)?)?s")
_EVALUATION = re.compile(r"(?i)(^|[._])(eval|valid|val_|test)")
_EPOCHS = re.compile(r"(?i)epoch|^ep$")
_BATCHES = re.compile(r"(?i)batch|loader|step|dataset|^(train_)?(ds|dl|it|iter|iteration|bs)$")
_NO_ROLLOUT = (Phase.DATA, Phase.EVALUATION, Phase.CHECKPOINT, Phase.COMPILE)


class Choice(NamedTuple):
    optimizer: Site | None = None
    iteration: Site | None = None
    """Runs of the optimizer with no run of this line between them are one step."""
    line: Site | None = None
    """If there is one, this is the step, and any optimizer's steps are the updates inside it."""

    @property
    def sites(self) -> list[Site]:
        return list(filter(None, self))


class Evidence(NamedTuple):
    survey: Survey
    probes: Mapping[Site, Probe]
    hot: set[Site]
    optimizer: Site | None
    optimizer_ran_ns: int
    """When it last did, or 0."""
    has_jax: bool
    now_ns: int
    hurry: bool
    """No more is to come."""
    has_choice: bool


class Chooser:
    """For one look at the evidence."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._samples = evidence.survey.samples
        self._age_ns = evidence.now_ns - evidence.survey.began_ns
        ran_ns = evidence.optimizer_ran_ns
        self._optimizer_runs = ran_ns > max(evidence.survey.began_ns, evidence.now_ns - _LONGEST_ROUND_NS)
        # JAX differentiates in Python only while it compiles.
        self._updates = [] if evidence.has_jax and not self._optimizer_runs else list(evidence.survey.updates)
        self.candidates: list[Site] = []
        """The lines to watch, those that matter most first."""
        self.choice = self._choose()

    def _choose(self) -> Choice | None:
        optimizer = self._evidence.optimizer
        self.candidates += filter(None, [optimizer])
        update = self._update_loop()
        if optimizer in self._evidence.hot:
            return None
        if self._optimizer_runs and optimizer:
            choice = self._by_optimizer(optimizer, update)
        elif update:  # the optimizer is compiled or written by hand, unless it has yet to run
            choice = self._once_counted(
                update[1], _LONG_NS if "step" in self._words(update[0]) else _A_WHILE_NS
            )
        else:
            return self._by_time()
        if busiest := self._evidence.survey.busiest():
            self.candidates += (loop.site for loop in self._nest(*busiest))
        return choice

    def _by_optimizer(self, optimizer: Site, update: tuple[Sample, Loop] | None) -> Choice | None:
        if update is None:
            unseen = self._age_ns > _LONG_NS and len(self._times(optimizer)) > 1
            return Choice(optimizer) if unseen else None
        sample, loop = update
        self.candidates.append(loop.site)
        outer = self._rollout_loop(sample, loop)
        self.candidates += [outer.site] if outer else []
        patience_ns = _BRIEFLY_NS if len(self._updates) >= _ENOUGH_UPDATES else _A_WHILE_NS
        if self._age_ns < patience_ns and not self._evidence.hurry:
            return None
        if loop.site in self._evidence.hot:
            return Choice(optimizer)
        runs, iterations = self._times(optimizer), self._times(loop.site)
        if len(runs) < 2 or not iterations:
            return None
        if _fewest_between(runs, iterations) > MOST_OPTIMIZERS:  # one for each parameter
            return Choice(line=loop.site)
        if outer and outer.site not in self._evidence.hot:
            rounds = self._times(outer.site)
            if len(rounds) < 2:
                return None if self._age_ns < _FOR_TRAINING_NS else Choice(optimizer, loop.site)
            if _come_in_bursts(runs, iterations, *rounds[-2:]):
                return Choice(optimizer, loop.site, outer.site)
        return Choice(optimizer, loop.site)

    def _update_loop(self) -> tuple[Sample, Loop] | None:
        """The loop in whose own body the model is updated: of a critic's and the generator's, the outer."""
        found = [(sample, loop) for sample in self._updates if (loop := _innermost(sample))]
        counts, examples = Counter(loop for _, loop in found), {loop: sample for sample, loop in found}
        least = min(max(2, _LEAST_UPDATE_SHARE * len(found)), max(counts.values(), default=0))
        ranked = sorted(counts, key=lambda loop: (examples[loop].loops.index(loop), -counts[loop]))
        ranked = [loop for loop in ranked if counts[loop] >= least]
        loop = next((loop for loop in ranked if not self._is_outrun(loop)), ranked[-1] if ranked else None)
        return (examples[loop], loop) if loop else None

    def _is_outrun(self, loop: Loop) -> bool:
        """The optimizer goes on without it: it has ended, or it is a loop around the steps."""
        probe = self._evidence.probes.get(loop.site)
        if probe is None:
            return False
        runs = self._times(self._evidence.optimizer)
        since = len(runs) - bisect_left(runs, probe.times[-1] if probe.times else probe.start_ns)
        return max(since, _fewest_between(runs, probe.times)) > MOST_OPTIMIZERS

    def _rollout_loop(self, update: Sample, inner: Loop) -> Loop | None:
        """A loop that gathers experience and then learns from it. Evaluation comes after the learning."""
        loops = update.loops[: update.loops.index(inner)]
        for index, outer in enumerate(loops):
            depth = update.depth_of(outer)
            gathering = sum(
                len(sample.loops) > index + 1
                and sample.loops[index] is outer
                and sample.loops[index + 1] is not update.loops[index + 1]
                and sample.phase not in _NO_ROLLOUT
                and not sample.updating
                and _offsets(sample) < _offsets(update)
                and not _is_evaluation(sample.path[depth + 1 :])
                for sample in self._samples
            )
            if gathering >= max(_LEAST_ROLLOUT_SHARE * len(self._samples), 3):
                return outer
        return None

    def _by_time(self) -> Choice | None:
        """With no optimizer: the outermost loop that holds the time, unless that one counts epochs."""
        busiest = self._evidence.survey.busiest()
        if busiest is None:
            return None
        sample, nest = busiest[0], self._nest(*busiest)
        self.candidates += (loop.site for loop in nest)
        chosen = nest[0]
        for inner in nest[1:]:
            if inner.site in self._evidence.hot or _matches(_BATCHES, chosen.heading, unless=_EPOCHS):
                break
            epochs = _matches(_EPOCHS, [*chosen.heading, inner.function.code.function])
            if not (epochs or _matches(_BATCHES, inner.heading) or self._is_idle(chosen)):
                break
            chosen = inner
        if (
            chosen.site in self._evidence.hot
            or self._evidence.optimizer_ran_ns > self._evidence.survey.began_ns
        ):
            return None
        inward = sample.path[sample.depth_of(nest[0]) : sample.depth_of(chosen) + 1]
        if self._evidence.has_choice and (sample.phase == Phase.EVALUATION or _is_evaluation(inward)):
            return None
        if self._may_precede_training(sample, chosen):
            return self._once_counted(chosen, _FOR_TRAINING_NS)
        return self._once_counted(chosen, _LONG_NS if is_package_file(chosen.site.code.file) else _BRIEFLY_NS)

    def _nest(self, sample: Sample, busy: list[Loop]) -> list[Loop]:
        """The user's loops, or else a library's, as far as they lie directly inside each other."""
        nest = [next((loop for loop in busy if not is_package_file(loop.site.code.file)), busy[0])]
        for inner in busy[busy.index(nest[0]) + 1 :]:
            between = sample.path[sample.depth_of(nest[-1]) : sample.depth_of(inner) + 1]
            owners = {is_package_file(function.code.file) for function, _ in between}
            if len(owners) != 1 or nest[-1].is_fetching(between[0][1]):
                break
            nest.append(inner)
        return nest

    def _may_precede_training(self, sample: Sample, loop: Loop) -> bool:
        """It may prepare data, evaluate or gather experience, in a program that also speaks of training."""
        if not _matches(_TRAINING, list(self._words(sample))):
            return False
        if self._evidence.optimizer and not self._evidence.has_jax:
            return True
        # Under JAX no optimizer runs in Python, so only names tell the training loop from the others.
        name = loop.site.code.function.rpartition(".")[2]
        return not any(
            _TRAINING.fullmatch(word) or re.search("step|update|grad|loss", word)
            for word in [name, *loop.words]
        )

    def _once_counted(self, loop: Loop, patience_ns: int) -> Choice | None:
        self.candidates.insert(1 if self._evidence.optimizer else 0, loop.site)
        times = self._times(loop.site)
        if len(times) < 2:
            return None
        waited_ns = self._evidence.now_ns - self._evidence.probes[loop.site].start_ns
        ready = waited_ns > patience_ns or (self._evidence.hurry and patience_ns <= _A_WHILE_NS)
        return Choice(line=loop.site) if ready else None

    def _is_idle(self, loop: Loop) -> bool:
        probe = self._evidence.probes.get(loop.site)
        if probe is None:
            return False
        return len(probe.times) < 2 and self._evidence.now_ns - max([probe.start_ns, *probe.times]) > _LONG_NS

    def _times(self, site: Site | None) -> Sequence[int]:
        probe = self._evidence.probes.get(site) if site else None
        return probe.times if probe else []

    @staticmethod
    def _words(sample: Sample) -> set[str]:
        return set().union(*(function.all_words for function, _ in sample.path))


def _innermost(sample: Sample) -> Loop | None:
    """But for `for optimizer in optimizers`."""
    for loop in reversed(sample.loops):
        steps_its_items = bool(loop.heading) and (loop.words[0], "step") in pairwise(loop.words)
        if "backward" in loop.words or not (steps_its_items or any(map(_OPTIMIZERS.fullmatch, loop.heading))):
            return loop
    return None


def _matches(pattern: re.Pattern[str], words: list[str], unless: re.Pattern[str] | None = None) -> bool:
    search = pattern.fullmatch if pattern is _TRAINING else pattern.search
    return any(search(word) and not (unless and unless.search(word)) for word in words)


def _is_evaluation(path: Sequence[tuple[Function, int]]) -> bool:
    return any(_EVALUATION.search(function.code.function) for function, _ in path)


def _offsets(sample: Sample) -> list[int]:
    return [offset for _, offset in sample.path]


def _fewest_between(runs: Sequence[int], marks: Sequence[int]) -> int:
    """Between any two neighbours of the last few marks."""
    places = [bisect_left(runs, mark) for mark in marks[-4:]]
    return min((after - before for before, after in pairwise(places)), default=0)


def _come_in_bursts(runs: Sequence[int], iterations: Sequence[int], start_ns: int, end_ns: int) -> bool:
    """Whether that round of the outer loop had several updates, and a long time with none."""
    inside = [each[bisect_left(each, start_ns) : bisect_left(each, end_ns)] for each in (runs, iterations)]
    if min(map(len, inside)) < 2 or end_ns - start_ns > _LONGEST_ROUND_NS:
        return False
    return inside[1][0] - start_ns > _LEAST_ROLLOUT_SHARE * (end_ns - start_ns)
