"""Cutting a job's run into slices, and choosing the ranges of slices for which the page holds a report.

A breakdown is derived from a merged window, and short windows tell less than their sum. So a short run has a report
for every range. A long one has slices that are long enough to be added up, and as many ranges as are quick to make.
"""

import heapq
import math
from collections import Counter
from collections.abc import Iterator, Sequence, Sized
from itertools import repeat, takewhile
from typing import NamedTuple

from opprofd.analysis.recording.schema import FAN_OUT
from opprofd.analysis.window.streams import Stream
from opprofd.common.units import MS
from opprofd.protos.v1.window_pb2 import Window

FEWEST_SLICES, MOST_SLICES = 8, 128
MOST_SLICES_WITH_EVERY_RANGE = 24
ROWS_IN_SLICES, ROWS_IN_RANGES, ROWS_IN_SHORT_RUNS = 1_300_000, 100_000, 600_000
"""The work that may go into each, as the rows of the windows' tables that are read.

The last is for every range of a run whose slices are too short to be added up well.
"""
_ROWS_OF_A_PROCESS = 100  # what even an empty one costs

Range = tuple[int, int]
"""The first slice, and the one after the last."""


class Plan(NamedTuple):
    edges: list[int]
    """Unix milliseconds. A slice holds the windows that end after its edge, and no later than the next."""
    ranges: list[Range]
    rows: int
    """What one range costs to make."""

    def is_needed(self, first: int, stop: int) -> bool:
        """Any other can be added up from these."""
        return stop - first in (1, len(self.edges) - 1)


def plan_of(totals: Sequence[Window], streams: Sequence[Stream], start_unix_ns: int) -> Plan:
    longest_ns = max(1, *(window.duration_ns for window in totals))
    lives = [(_rows(window), max(window.duration_ns, 0) / longest_ns) for window in totals]
    # A worker that lives for one epoch is in few slices, but in about a third of all ranges.
    rows = math.ceil(sum(own * min(share + 1 / 3, 1) for own, share in lives))
    rows_a_slice = math.ceil(sum(own * share for own, share in lives)) or rows
    affordable = ROWS_IN_RANGES // rows
    every_range = max(n for n in range(MOST_SLICES_WITH_EVERY_RANGE + 1) if _pairs(n) <= affordable)
    windows = max(stream.size(0, len(stream.ends)) for stream in streams)
    long_enough = min(-(-windows // FAN_OUT), MOST_SLICES, ROWS_IN_SLICES // rows_a_slice)
    each = -(-windows // max(every_range, long_enough, FEWEST_SLICES))
    if each > FAN_OUT:  # whole roll-ups are quicker to read
        each += -each % (FAN_OUT**2 if each > 4 * FAN_OUT**2 else FAN_OUT)
    ends = sorted({-(-end // MS) for end in _slice_ends(streams, each)})
    first_end = min(stream.ends[0] for stream in streams)
    edges = [min(-(-start_unix_ns // MS), (first_end - 1) // MS), *ends]
    if each < FAN_OUT and _pairs(len(ends)) * rows <= ROWS_IN_SHORT_RUNS:
        affordable = max(affordable, _pairs(len(ends)))
    choices = (_ranges(len(ends), longest) for longest in range(1, len(ends) + 1))
    least = {(0, len(ends)), *((first, first + 1) for first in range(len(ends)))}
    *_, ranges = least, *takewhile(lambda ranges: len(ranges) <= affordable, choices)
    return Plan(edges, sorted(ranges), rows)


def _pairs(slices: int) -> int:
    return slices * (slices + 1) // 2


def _rows(window: Window) -> int:
    traced = window.traced
    tables: tuple[Sized, ...] = (
        window.python.stacks,
        window.native.lines,
        traced.calls,
        traced.kernels,
        traced.gpu_parts,
    )
    return _ROWS_OF_A_PROCESS + sum(map(len, tables))


def _slice_ends(streams: Sequence[Stream], each: int) -> Iterator[int]:
    """A slice ends before any process has more than so many windows in it. Later windows move no earlier end."""
    counts: Counter[int] = Counter()
    previous = 0
    windows = (zip(one.ends, repeat(place), one.sizes or repeat(1)) for place, one in enumerate(streams))
    for end, place, size in heapq.merge(*windows):
        if counts[place] and counts[place] + size > each:
            yield previous
            counts.clear()
        counts[place] += size
        previous = end
    yield previous


def _ranges(slices: int, longest: int) -> set[Range]:
    """Up to `longest` single slices in a row, then as many pairs, and so on."""
    return {
        (first, min(first + (count << level), slices))
        for level in range(slices.bit_length() + 1)
        for first in range(0, slices, 1 << level)
        for count in range(1, longest + 1)
    }
