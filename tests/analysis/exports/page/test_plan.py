"""Cutting a run into the page's slices."""

import random
from bisect import bisect_right
from itertools import accumulate, combinations, pairwise

import pytest

from opprofd.analysis.exports.html.data.plan import MOST_SLICES, plan_of
from opprofd.analysis.window.streams import Stream
from opprofd.common.units import MS
from opprofd.protos.v1.window_pb2 import Window
from tests.support.made_windows import INTERVAL_NS, START_NS


def streams_on_nodes(rng, nodes, windows):
    """Each node cuts its windows at times of its own."""
    lengths = ([round(INTERVAL_NS * rng.uniform(1, 1.01)) for _ in range(windows)] for _ in range(nodes))
    ends = (list(accumulate(own, initial=START_NS + rng.randrange(INTERVAL_NS)))[1:] for own in lengths)
    return [Stream(("n", node, 0), own, None, None) for node, own in enumerate(ends)]


@pytest.mark.parametrize("seed", range(12))
def test_every_window_is_in_one_slice_and_every_slice_is_stored(seed):
    rng = random.Random(seed)
    nodes, windows = rng.choice([1, 2, 16]), rng.choice([1, 2, 9, 70, 1000, 5000])
    streams = streams_on_nodes(rng, nodes, windows)
    edges, ranges, _ = plan_of([Window(duration_ns=1)] * nodes, streams, START_NS)
    slices = len(edges) - 1
    assert edges == sorted(set(edges)) and min(windows, 4) <= slices <= 1.1 * MOST_SLICES
    for stream in streams:
        assert [bisect_right(stream.ends, edge * MS) for edge in (edges[0], edges[-1])] == [0, windows]
    assert {(0, slices), *pairwise(range(slices + 1))} <= set(ranges)


@pytest.mark.parametrize("ranks", [1, 64])
def test_a_short_run_has_every_range(ranks):
    edges, ranges, _ = plan_of(
        [Window(duration_ns=1)] * ranks, streams_on_nodes(random.Random(0), 1, 45) * ranks, START_NS
    )
    assert len(edges) > 8 and ranges == list(combinations(range(len(edges)), 2))
