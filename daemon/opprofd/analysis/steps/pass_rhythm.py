"""The length of a step from the times at which native samples saw backward passes begin."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from opprofd.analysis.steps.rhythm import Cycle, interrupted
from opprofd.protos.v1.native_pb2 import BackwardPass

# Samples come evenly, so where this share of the passes got two, hardly any pass got none.
_SEEN_TWICE = 0.4
_FEWEST_GAPS = 3
_FEWEST_BRIEF_GAPS = 6
_MOST_STEPS_IN_SHORT_GAP = 6
_SHORT_GAP = 0.1  # a quantile
# How far from a whole number of steps a gap may be: where most are one step, and where they are several.
_OFF_BEAT, _OFF_BEAT_OF_SEVERAL = 0.25, 0.15
# With fewer gaps than this, chance would fit them too, unless each is much closer.
_MANY_GAPS, _OFF_BEAT_OF_FEW = 12, 0.07
_ON_BEAT = 0.85  # of the gaps
_ROUGH_FITS = 3
# A thread that mostly sleeps gets a sample every so many steps, and that rhythm is the sampler's own.
_SAMPLERS_OWN = 0.15
_ALIKE = 0.6  # of the gaps


class Gap(NamedTuple):
    """From one pass that was seen to the next."""

    end_ns: int
    duration_ns: int
    steps: float


def gaps_in_steps(passes: Sequence[BackwardPass], running: float) -> list[Gap]:
    """Empty where they show no rhythm. `running` is the thread's share of time on a core."""
    gaps = [Gap(b.start_ns, b.start_ns - a.start_ns, 1) for a, b in pairwise(passes)]
    if len(gaps) < _FEWEST_GAPS or min(min(gap.duration_ns for gap in gaps), passes[-1].period_ns) <= 0:
        return []
    period_ns = passes[-1].period_ns
    if sum(one.samples > 1 for one in passes) >= _SEEN_TWICE * len(passes):
        cycles = [Cycle(0, 0, gap.duration_ns // period_ns) for gap in gaps]
        return [gap for index, gap in enumerate(gaps) if not interrupted(cycles, index)]
    beat_ns = _beat(sorted(gap.duration_ns for gap in gaps)) if len(gaps) >= _FEWEST_BRIEF_GAPS else None
    if beat_ns is None or abs(beat_ns * running / period_ns - 1) < _SAMPLERS_OWN:
        return []
    return [gap._replace(steps=max(round(gap.duration_ns / beat_ns), 1)) for gap in gaps]


def may_be_alias(gaps: Sequence[Gap], samples_in_step: float) -> bool:
    """A much faster loop that nearly keeps step with even samples seems to turn slowly, and steadily."""
    if samples_in_step < 1:
        return False
    return len(gaps) < _MANY_GAPS or max(Counter(gap.steps for gap in gaps).values()) > _ALIKE * len(gaps)


def _beat(gaps_ns: Sequence[int]) -> float | None:
    """The longest time of which nearly all of these sorted gaps are whole multiples."""
    many = len(gaps_ns) >= _MANY_GAPS
    for steps in range(1, _MOST_STEPS_IN_SHORT_GAP + 1):
        beat_ns = gaps_ns[int(_SHORT_GAP * len(gaps_ns))] / steps
        for _ in range(_ROUGH_FITS):
            beat_ns = median(ns / max(round(ns / beat_ns), 1) for ns in gaps_ns)
        counts = [max(round(ns / beat_ns), 1) for ns in gaps_ns]
        allowed = _OFF_BEAT if median(counts) == 1 else _OFF_BEAT_OF_SEVERAL
        allowed = allowed if many else _OFF_BEAT_OF_FEW
        on_beat = sum(abs(ns / beat_ns - count) <= allowed for ns, count in zip(gaps_ns, counts, strict=True))
        if on_beat >= (_ON_BEAT if many else 1) * len(gaps_ns):
            return beat_ns
    return None
