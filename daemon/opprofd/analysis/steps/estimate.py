"""Step time from outside, estimated from the order of the training thread's stacks.

Where native samples show when backward passes began, their exact times settle what the order leaves rough.
"""

from array import array
from collections import Counter, deque
from itertools import chain
from typing import NamedTuple

from opprofd.analysis.classify.activity import classify
from opprofd.analysis.classify.rules import Activity
from opprofd.analysis.steps.loop_arc import Arc, Seen, candidate_arcs
from opprofd.analysis.steps.pass_rhythm import gaps_in_steps, may_be_alias
from opprofd.analysis.steps.rhythm import Cycle, allows_period, brief_share, cycles_of, is_rough, period
from opprofd.analysis.steps.summary import MICROSTEPS
from opprofd.analysis.window.stacks import Stack, decode_stacks
from opprofd.common.units import SECOND
from opprofd.protos.v1.common_pb2 import ROLE_LAUNCHER, ROLE_WORKER
from opprofd.protos.v1.native_pb2 import BackwardPass
from opprofd.protos.v1.window_pb2 import Steps, Window

# Enough cycles to judge how many were missed, and enough samples for steps of a minute.
_KEPT_CYCLES = 250
_KEPT_SAMPLES = 9000
_KEPT_STACKS = 2000
_LARGEST_GAP_NS = SECOND // 2
# Cycles this long are hardly ever missed, so they need no older ones to correct their count.
_SELF_EVIDENT_SAMPLES = 10
# Without a backward pass to mark the step, a cycle has to repeat before it is believed.
_LEAST_UNMARKED_CYCLES = 2
# An arc that cuts through an inner loop gives a period shorter by at least this factor.
_INNER_LOOP = 1.4
# Workers deliver batches in bursts, and the steps of one burst can be told apart only if they are this long.
_BURSTY_WAIT = 0.2
_BURST_STEP_SAMPLES = 8
# A DataLoader has one of these threads for each worker.
_FEEDER = "QueueFeederThread"
_NOT_OF_A_STEP = (Activity.CHECKPOINT, Activity.COMPILE)
_KEPT_PASSES = 40
_SHORTEST_STEP_PERIODS = 8.5
_TOO_SHORT_PERIODS = 7
# Steps this long are all counted from the stacks.
_EXACT_SAMPLES = 25
_AGREEING = 1.5
_SECOND_BACKWARD = 0.1  # of the backward samples
_FRAGMENTED = 0.02  # of the time, throttled: it then stands still in the middle of passes
# With fewer samples the estimate is absent or rough: stacks in the briefer part of a step, where the order
# alone counts, and else stacks and native samples in a whole step.
_NEEDED_IN_BRIEF_PART = 3.3
_NEEDED_TIMED = (2.4, 10)
_REMEMBERED_NEEDS = 8  # windows, so that a noisy estimate does not make a rate flutter
_SAME_RATE = 0.9


class LeastRates(NamedTuple):
    """What the samplers must keep up for steps like the latest to be estimated."""

    python_hz: float = 0
    native_hz: float = 0


class _Rhythm(NamedTuple):
    arc: Arc
    in_arc: bytes
    cycles: list[Cycle]
    period: float | None


class StepEstimator:
    """Follows one process. Each window is credited with the steps that were recognised during it."""

    def __init__(self) -> None:
        self.least_rates = LeastRates()
        self._needs: deque[list[float]] = deque(maxlen=_REMEMBERED_NEEDS)
        self._rate = self._untimed_step_hz = 0.0
        self._reset()

    def _reset(self) -> None:
        self._keys: dict[Stack, int] = {}
        self._known: list[tuple[Stack, str, Activity]] = []
        self._series: list[int] = []
        # On a clock that runs only during the samples that are kept.
        self._times_ns = array("q")
        self._credited_ns = -1
        self._series_end_unix_ns = 0
        self._passes: deque[BackwardPass] = deque(maxlen=_KEPT_PASSES)
        self._credited_pass_ns = 0

    def update(self, window: Window) -> None:
        python = window.python
        if not python.stack_series or window.process.role in (ROLE_WORKER, ROLE_LAUNCHER):
            return
        if abs(python.series_start_unix_ns - self._series_end_unix_ns) > _LARGEST_GAP_NS:
            self._reset()
        self._series_end_unix_ns = python.series_start_unix_ns + python.series_duration_ns
        self._follow_rate(window)
        older = len(self._series)
        self._append(window)
        self._passes.extend(window.native.backward_series)
        paused = len(self._series) - older < len(python.stack_series)
        if paused or window.host_figures.throttled_ns > _FRAGMENTED * window.duration_ns:
            self._passes.clear()
        if len(self._series) == older:
            return
        counts = Counter(self._series)
        waiting = self._waiting_for_bursts(window, counts)
        rhythm, least_cycles = self._find_rhythm(counts, bursty=bool(waiting))
        timed = not waiting and self._credit_passes(window, rhythm, counts)
        if not timed and len(rhythm.cycles) >= least_cycles:
            self._credit(window, rhythm, older, _BURST_STEP_SAMPLES / (1 - waiting + 1e-9) if waiting else 0)
        if window.steps.estimated_ns and (timed or rhythm.cycles):
            self._note_needs(window.steps, rhythm, timed)
        if window.steps.estimated_ns and self._passes:
            self._credited_pass_ns = self._passes[-1].start_ns
        recent = rhythm.cycles[-_KEPT_CYCLES].start if len(rhythm.cycles) > _KEPT_CYCLES else 0
        self._forget(max(recent, len(self._series) - _KEPT_SAMPLES))

    def _follow_rate(self, window: Window) -> None:
        """Cycles that were sampled at another rate would give a wrong count of those that go unseen."""
        expected = sum(status.expected for status in window.sources if status.name == "python")
        earlier, self._rate = self._rate, expected * SECOND / max(window.duration_ns, 1)
        lower, higher = sorted((earlier, self._rate))
        if lower < _SAME_RATE * higher and lower < _EXACT_SAMPLES * self._untimed_step_hz:
            self._forget(len(self._series) - 1)

    def _note_needs(self, steps: Steps, rhythm: _Rhythm, timed: bool) -> None:
        step_hz = steps.estimated_microsteps / MICROSTEPS * SECOND / steps.estimated_ns
        self._untimed_step_hz = 0 if timed else step_hz
        if timed:
            needed = [samples * step_hz for samples in _NEEDED_TIMED]
        else:
            needed = [_NEEDED_IN_BRIEF_PART / brief_share(rhythm.cycles) * step_hz, 0]
        self._needs.append(needed)
        self.least_rates = LeastRates(*map(max, zip(*self._needs, strict=True)))

    def _append(self, window: Window) -> None:
        python = window.python
        stacks = decode_stacks(window.stack_table)
        keys = {index: self._key(stacks[index]) for index in set(python.stack_series)}
        interval_ns = max(python.series_duration_ns // len(python.stack_series), 1)
        now_ns = self._times_ns[-1] if self._times_ns else 0
        for key in map(keys.__getitem__, python.stack_series):
            if self._known[key][2] not in _NOT_OF_A_STEP:
                now_ns += interval_ns
                self._series.append(key)
                self._times_ns.append(now_ns)

    def _key(self, stack: Stack) -> int:
        key = self._keys.setdefault(stack, len(self._known))
        if key == len(self._known):
            site = classify(stack)
            self._known.append((stack, site.phase, site.activity))
        return key

    def _waiting_for_bursts(self, window: Window, counts: Counter[int]) -> float:
        if len({row.tid for row in window.python.stacks if row.thread == _FEEDER}) == 1:
            return 0.0
        waits = sum(n for key, n in counts.items() if self._known[key][2] is Activity.WORKER_WAIT)
        return waits / counts.total() if waits > _BURSTY_WAIT * counts.total() else 0.0

    def _find_rhythm(self, counts: Counter[int], *, bursty: bool) -> tuple[_Rhythm, int]:
        arcs, trains = candidate_arcs(self._seen(counts), backward_only=True)
        best = self._follow(arcs)
        if trains and not bursty:
            # An evaluation or a pause must have no say in which lines make up half of a step.
            in_steps = Counter(chain(*(self._series[cycle.start : cycle.end] for cycle in best.cycles)))
            arcs, _ = candidate_arcs(self._seen(in_steps or counts), backward_only=False)
            best = best if arcs == [best.arc] else self._follow(arcs)
        return best, 1 if trains else _LEAST_UNMARKED_CYCLES

    def _seen(self, counts: Counter[int]) -> dict[int, Seen]:
        return {key: Seen(*self._known[key][:2], samples) for key, samples in counts.items()}

    def _follow(self, arcs: list[Arc]) -> _Rhythm:
        best = _Rhythm(frozenset(), b"", [], None)
        for arc in arcs:
            in_arc = bytes(map(arc.__contains__, self._series))
            cycles = cycles_of(in_arc)
            length = period(cycles, in_arc)
            if not best.in_arc or (length and length > _INNER_LOOP * (best.period or 0)):
                best = _Rhythm(arc, in_arc, cycles, length)
        return best

    def _credit_passes(self, window: Window, rhythm: _Rhythm, counts: Counter[int]) -> bool:
        """Says whether the times of the backward passes can be relied on."""
        counted = rhythm.period if rhythm.period and not is_rough(rhythm.cycles, rhythm.period) else 0
        if not window.native.backward_series or counted >= _EXACT_SAMPLES:
            return False
        running = _running(window)
        gaps = gaps_in_steps(list(self._passes), running)
        if not gaps or self._has_second_backward(counts):
            return False
        step_ns = sum(gap.duration_ns for gap in gaps) / sum(gap.steps for gap in gaps)
        length = step_ns * (len(self._series) - 1) / max(self._times_ns[-1] - self._times_ns[0], 1)
        period_ns = self._passes[-1].period_ns
        periods = step_ns / period_ns
        latest = gaps[-len(window.native.backward_series) :]
        if sum(gap.duration_ns / gap.steps for gap in latest) < _TOO_SHORT_PERIODS * period_ns * len(latest):
            return True  # too short to time, so a rhythm in the order would be a chance one
        if counted:
            agrees = 1 / _AGREEING < length / counted < _AGREEING
        else:
            agrees = allows_period(rhythm.in_arc, length, confirm=may_be_alias(gaps, periods * running))
        if not agrees or periods < _SHORTEST_STEP_PERIODS:
            return False
        if pending := [gap for gap in gaps if gap.end_ns > self._credited_pass_ns]:
            window.steps.estimated_ns = sum(gap.duration_ns for gap in pending)
            window.steps.estimated_microsteps = round(MICROSTEPS * sum(gap.steps for gap in pending))
            self._credited_ns = self._times_ns[-1]
        return True

    def _has_second_backward(self, counts: Counter[int]) -> bool:
        callers: Counter[Stack] = Counter()
        for key, samples in counts.items():
            stack, phase, _ = self._known[key]
            if phase == "backward" and (site := classify(stack)).in_engine:
                callers[site.path] += samples
        others = callers.total() - max(callers.values(), default=0)
        return others > max(_SECOND_BACKWARD * callers.total(), 1)

    def _credit(self, window: Window, rhythm: _Rhythm, older: int, shortest: float) -> None:
        basis, length = rhythm.cycles, rhythm.period
        pending = [cycle for cycle in basis if self._times_ns[cycle.end - 1] > self._credited_ns]
        fresh = [cycle for cycle in pending if cycle.end >= older]
        if len(fresh) > (0 if self._credited_ns > 0 else 1) and _mean_length(fresh) >= _SELF_EVIDENT_SAMPLES:
            # Older cycles that were too short to credit must not be averaged with these.
            own = fresh if _mean_length(basis) < _SELF_EVIDENT_SAMPLES and not length else pending
            if own_length := period(own, rhythm.in_arc):
                pending, basis, length = own, own, own_length
        if not length or not pending or length < shortest or is_rough(basis, length):
            return
        times_ns = self._times_ns
        window.steps.estimated_ns = sum(times_ns[cycle.end] - times_ns[cycle.start] for cycle in pending)
        window.steps.estimated_microsteps = round(MICROSTEPS * len(pending) * _mean_length(basis) / length)
        self._credited_ns = times_ns[pending[-1].end]

    def _forget(self, samples: int) -> None:
        del self._series[: max(samples, 0)], self._times_ns[: max(samples, 0)]
        if len(self._known) > _KEPT_STACKS:
            known, self._known, self._keys = self._known, [], {}
            self._series = [self._key(known[key][0]) for key in self._series]


def _running(window: Window) -> float:
    tids = {row.tid for row in window.python.stacks if row.training}
    host = window.host_figures
    return sum(thread.cpu_ns for thread in host.threads if thread.tid in tids) / max(host.observed_ns, 1)


def _mean_length(cycles: list[Cycle]) -> float:
    return sum(cycle.length for cycle in cycles) / len(cycles)
