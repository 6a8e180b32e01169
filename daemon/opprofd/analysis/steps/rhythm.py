"""The length of a loop's cycle, from samples that only say whether they fell in one part of it.

py-spy samples at random (Poisson) moments and keeps their order but not their times. So cycles are
counted, as entries into one arc of the loop, and the count is corrected for the cycles in which the arc,
or the rest, got no sample. Lengths here are in samples.
"""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

# Samples of a faster loop are nearly independent of each other, and hold no rhythm.
_SHORTEST_CYCLE = 3.8
_SHORTEST_ARC = 0.8
_SIGNIFICANCE = 4.3
_BOUND_ERRORS = 2.5
_TELLING_SAMPLES = 190
_CONFIRMING = 3
_LARGEST_ERROR = 0.05
_LEAST_SHARE = 0.15
# A run this many times shorter than its neighbours is a torn read.
_BLIP = 16
# A cycle this many times as long as its neighbours held something else too, such as an evaluation.
_INTERRUPTED = 3
_INTERRUPTED_SLACK = 10
_NEIGHBOURS = 4


class Cycle(NamedTuple):
    """From one entry into the arc to the next."""

    start: int
    inside: int
    length: int

    @property
    def end(self) -> int:
        return self.start + self.length


def cycles_of(in_arc: bytes) -> list[Cycle]:
    """The whole, uninterrupted cycles in a series of zeros and ones."""
    cycles = []
    position = 0
    entry, inside = None, 0
    for flag, length in _runs(in_arc):
        if flag and position:
            if entry is not None:
                cycles.append(Cycle(entry, inside, position - entry))
            entry, inside = position, length
        position += length
    return [cycle for index, cycle in enumerate(cycles) if not interrupted(cycles, index)]


def period(cycles: Sequence[Cycle], in_arc: bytes) -> float | None:
    """The true cycle's length, or None where chance or mere pauses would explain the series."""
    samples = sum(cycle.length for cycle in cycles)
    if not samples:
        return None
    share = sum(cycle.inside for cycle in cycles) / samples
    entry_rate = len(cycles) / samples
    persistence = 1 - entry_rate / (share * (1 - share))
    if persistence * math.sqrt(samples) < _SIGNIFICANCE:
        return None
    length = _solve(entry_rate, share)
    if length < _SHORTEST_CYCLE or length * min(share, 1 - share) < _SHORTEST_ARC:
        return None
    # Pauses also make neighbours alike, but only a rhythm makes samples half a cycle apart unlike.
    flags = b"".join(in_arc[cycle.start : cycle.end] for cycle in cycles)
    lag = int(length / 2) + 1
    both = (int.from_bytes(flags[lag:], "big") & int.from_bytes(flags[:-lag], "big")).bit_count()
    return length if both < share * share * (samples - lag) else None


def longest_period(in_arc: bytes) -> float | None:
    """A bound for a cycle too short to measure: a longer one would have left fewer entries."""
    share = in_arc.count(1) / max(len(in_arc), 1)
    if not _LEAST_SHARE <= share <= 1 - _LEAST_SHARE:
        return None
    error = share * (1 - share) / math.sqrt(len(in_arc))
    fewest = in_arc.count(b"\0\1") / len(in_arc) - _BOUND_ERRORS * error
    return _solve(fewest, share) if fewest > 0 else None


def brief_share(cycles: Sequence[Cycle]) -> float:
    """Of the arc, or of the rest if that is shorter."""
    share = sum(cycle.inside for cycle in cycles) / sum(cycle.length for cycle in cycles)
    return min(share, 1 - share)


def is_rough(cycles: Sequence[Cycle], length: float) -> bool:
    """Whether one part is so brief that the count of cycles rests on a guess at how many were missed."""
    brief = brief_share(cycles)
    return brief < _LEAST_SHARE and math.exp(-length * brief) > _LARGEST_ERROR**2 * len(cycles)


def allows_period(in_arc: bytes, length: float, *, confirm: bool) -> bool:
    """Whether neighbours are as alike as such a cycle makes them and, to `confirm` it, more than by chance."""
    share = in_arc.count(1) / max(len(in_arc), 1)
    if len(in_arc) < _TELLING_SAMPLES:
        return False
    if share in (0, 1):
        return not confirm
    seen, expected = (
        (1 - entry_rate / (share * (1 - share))) * math.sqrt(len(in_arc))
        for entry_rate in (in_arc.count(b"\0\1") / len(in_arc), _entry_rate(length, share))
    )
    if confirm and seen < _CONFIRMING:
        return False
    return seen >= min(expected - _BOUND_ERRORS, max(_SIGNIFICANCE, expected / 2))


def _solve(entry_rate: float, share: float) -> float:
    low, high = 0.1, 1 / entry_rate
    for _ in range(24):
        middle = (low + high) / 2
        low, high = (middle, high) if _entry_rate(middle, share) > entry_rate else (low, middle)
    return high


def _entry_rate(length: float, share: float) -> float:
    """The chance that a sample is outside the arc and the next one inside."""
    seen_both = math.expm1(-length * share) * math.expm1(-length * (1 - share))
    return seen_both / (length * -math.expm1(-length))


def _runs(in_arc: bytes) -> list[tuple[int, int]]:
    runs = [(flag, len(list(group))) for flag, group in groupby(in_arc)]
    # The length of the run in which a typical sample lies. Blips hardly move it.
    typical = [
        sum(length * length for flag, length in runs if flag == side) / max(in_arc.count(side), 1)
        for side in (0, 1)
    ]
    joined: list[tuple[int, int]] = []
    for flag, length in runs:
        if joined and (flag == joined[-1][0] or length * _BLIP <= min(typical)):
            joined[-1] = (joined[-1][0], joined[-1][1] + length)
        else:
            joined.append((flag, length))
    return joined


def interrupted(cycles: Sequence[Cycle], index: int) -> bool:
    length = cycles[index].length
    if length <= _INTERRUPTED_SLACK + _INTERRUPTED * 2:
        return False
    around = [*cycles[max(index - _NEIGHBOURS, 0) : index], *cycles[index + 1 : index + 1 + _NEIGHBOURS]]
    # Cycles that have become longer for good have a neighbour like themselves on one side.
    adjacent = [*cycles[max(index - 1, 0) : index], *cycles[index + 1 : index + 2]]
    if len(around) < 2 or any(other.length * 2 > length for other in adjacent):
        return False
    return length > _INTERRUPTED * sum(other.length for other in around) / len(around) + _INTERRUPTED_SLACK
