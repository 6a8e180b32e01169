"""Finding a part of the training loop that runs once in each step, from the training thread's stacks."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from opprofd.analysis.window.stacks import Frame, Stack

# With less backward time than this, the backward pass is no guide to where the loop is.
_LEAST_BACKWARD = 0.02
_ENOUGH_BACKWARD_SAMPLES = 30
# A line with more of the samples than this holds the loop, or most of it.
_DOMINANT = 0.75
_PURE = 0.9
_BALANCED = 0.25
_MOST_CANDIDATES = 4
_MOST_LINES = 16


class Seen(NamedTuple):
    stack: Stack
    phase: str
    samples: int


Arc = frozenset[int]
"""Keys of the stacks that lie in it."""


def candidate_arcs(seen: Mapping[int, Seen], *, backward_only: bool) -> tuple[list[Arc], bool]:
    """Arcs, the nearest to half of the samples first, and whether a backward pass vouches for them."""
    total = _samples(seen)
    backward = _phases(seen)["backward"]
    trains = backward >= min(_LEAST_BACKWARD * total, _ENOUGH_BACKWARD_SAMPLES)
    lines = _loop_lines(seen, total, trains)
    if not lines:
        return [], False
    shares = [_samples(line) / total for line in lines]
    if trains:
        anchor = max(range(len(lines)), key=lambda index: _phases(lines[index])["backward"])
        ranges = [(anchor, anchor + 1)]
        if not backward_only:
            ranges += [(anchor, len(lines)), (0, anchor + 1), (0, len(lines))]
            ranges += [(start, len(lines)) for start in range(anchor) if _phases(lines[start])["forward"]][:1]
    else:
        ranges = [(start, end) for end in range(1, len(lines) + 1) for start in range(end)]
    distance = {span: abs(sum(shares[span[0] : span[1]]) - 0.5) for span in ranges}
    best = sorted(distance, key=distance.__getitem__)[: 1 if trains else _MOST_CANDIDATES]
    kept = best[:1] + [span for span in best[1:] if distance[span] <= 0.5 - _BALANCED]
    return [frozenset(key for line in lines[start:end] for key in line) for start, end in kept], trains


def _loop_lines(seen: Mapping[int, Seen], total: int, trains: bool) -> list[dict[int, Seen]]:
    """The stacks under each line of the function that holds the step, in the order of the lines."""
    depth = 0
    while True:
        lines: dict[Frame, dict[int, Seen]] = {}
        for key, one in seen.items():
            if len(one.stack) > depth:
                lines.setdefault(one.stack[depth], {})[key] = one
        if not lines:
            return []
        if trains:
            main = max(lines.values(), key=lambda line: _phases(line)["backward"])
        else:
            main = max(lines.values(), key=_samples)
        # Inside one phase are the loops over layers, items and parameters, which are not steps.
        phase, samples = _phases(main).most_common(1)[0]
        one_phase = phase != "other" and samples >= _PURE * _samples(main)
        goes_deeper = any(len(one.stack) > depth + 1 for one in main.values())
        if one_phase or not goes_deeper or not (trains or _samples(main) > _DOMINANT * total):
            largest = sorted(lines, key=lambda frame: -_samples(lines[frame]))[:_MOST_LINES]
            return [lines[frame] for frame in sorted(largest)]
        seen, depth = main, depth + 1


def _samples(seen: Mapping[int, Seen]) -> int:
    return sum(one.samples for one in seen.values())


def _phases(seen: Mapping[int, Seen]) -> Counter[str]:
    phases: Counter[str] = Counter()
    for one in seen.values():
        phases[one.phase] += one.samples
    return phases
