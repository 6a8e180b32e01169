"""Cutting a job's run into slices, and choosing the ranges of slices for which the page holds a report.

A breakdown is derived from a merged window, and short windows tell less than their sum. So a short run has a report
for every range. A long one has slices that are long enough to be added up, and as many ranges as are quick to make.
"""

import heapq
import math
from collections import Counter
from collections.abc import Iterator, Sequence, Sized
from itertools import pairwise, repeat, takewhile
from statistics import quantiles
from typing import NamedTuple

from opprofd.analysis.recording.schema import FAN_OUT
from opprofd.analysis.report.jobs import trainers_among
from opprofd.analysis.window import process_key
from opprofd.analysis.window.streams import Stream
from opprofd.common.units import MS, SECOND
from opprofd.protos.v1.window_pb2 import Window

FEWEST_SLICES, MOST_SLICES = 8, 128
MOST_SLICES_WITH_EVERY_RANGE = 24
ROWS_IN_SLICES, ROWS_IN_RANGES, ROWS_IN_SHORT_RUNS = 1_300_000, 100_000, 600_000
"""The work that may go into each, as the rows of the windows' tables that are read.

The last is for every range of a run whose slices are too short to be added up well.
"""
_ROWS_A_SECOND, _MOST_ROWS_FOR_FINER_SLICES = 3000, 300_000
"""A run of a few minutes is worth more work than one of seconds, or its slices would be too wide."""
_WIDEST = 1.25
"""A slice's length, over that of its usual number of windows at the usual interval."""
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
    earned = min(_ROWS_A_SECOND * longest_ns // SECOND, _MOST_ROWS_FOR_FINER_SLICES)
    most_ranges = max(affordable, earned // rows)
    every_range = max(n for n in range(MOST_SLICES_WITH_EVERY_RANGE + 1) if _pairs(n) <= most_ranges)
    # Another process's window may end just before theirs, and so would move an edge by a whole interval.
    trainers = set(map(process_key, trainers_among(totals)))
    leading = [stream for stream in streams if stream.process in trainers] or streams
    busiest = max(leading, key=lambda stream: stream.size(0, len(stream.ends)))
    interval_ns = _interval_ns(busiest) or longest_ns
    windows = max(busiest.size(0, len(busiest.ends)), round(longest_ns / interval_ns))
    long_enough = min(-(-windows // FAN_OUT), MOST_SLICES, ROWS_IN_SLICES // rows_a_slice)
    each = -(-windows // max(every_range, long_enough, FEWEST_SLICES))
    if each > FAN_OUT:  # whole roll-ups are quicker to read
        each += -each % (FAN_OUT**2 if each > 4 * FAN_OUT**2 else FAN_OUT)
    cuts = _cuts(leading, each, (each + 0.25) * _WIDEST * interval_ns)
    ends = sorted({-(-end // MS) for end in (*cuts, max(stream.ends[-1] for stream in streams))})
    # A run ends within a window, which may leave a sliver.
    if len(ends) > 1 and (ends[-1] - ends[-2]) * MS < interval_ns * min(each / 8, 0.5):
        del ends[-2]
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


def _interval_ns(stream: Stream) -> float | None:
    """One of its shorter ones, since the daemon lengthens them to save work."""
    steps = enumerate(pairwise(stream.ends), 1)
    intervals = [(end - start) / stream.size(place, place + 1) for place, (start, end) in steps]
    return quantiles(intervals, method="inclusive")[0] if len(intervals) > 1 else None


def _cuts(streams: Sequence[Stream], each: int, widest_ns: float) -> Iterator[int]:
    """A slice ends before a process has too many windows in it, or too long. Later windows move no earlier end."""
    counts: Counter[int] = Counter()
    start = previous = min(stream.ends[0] for stream in streams)
    windows = (zip(one.ends, repeat(place), one.sizes or repeat(1)) for place, one in enumerate(streams))
    for end, place, size in heapq.merge(*windows):
        if counts[place] and (counts[place] + size > each or end - start > widest_ns):
            yield (start := previous)
            counts.clear()
        counts[place] += size
        previous = end


def _ranges(slices: int, longest: int) -> set[Range]:
    """Up to `longest` single slices in a row, then as many pairs, and so on."""
    return {
        (first, min(first + (count << level), slices))
        for level in range(slices.bit_length() + 1)
        for first in range(0, slices, 1 << level)
        for count in range(1, longest + 1)
    }
