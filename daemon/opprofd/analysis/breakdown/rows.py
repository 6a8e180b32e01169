"""Summing slices into rows."""

from collections import Counter

from opprofd.analysis.breakdown.model import Row, Slice
from opprofd.protos.v1.window_pb2 import Window


def rows_of(slices: dict[Slice, int], window: Window) -> list[Row]:
    sums: Counter[Slice] = Counter()
    for one, ns in slices.items():
        sums[one._replace(stack=())] += ns
    total_ns = sums.total()
    return [
        Row(
            one.activity,
            one.state,
            one.phase,
            one.frame,
            None,
            None,
            None,
            None,
            None,
            False,
            ns,
            ns / total_ns,
        )
        for one, ns in sums.most_common()
    ]
