"""Which event lies inside which.

With the events ordered by thread and start, those inside an event are the ones that follow it, up to the
first that starts after its end. An event belongs where it starts: one that overhangs its parent is a child.
"""

from array import array
from itertools import pairwise

import numpy as np

from opprofd.analysis.traces.event_list import EventList
from opprofd.analysis.traces.events import Ints, Kind, Mask

NOWHERE = -1

# Of two events with equal times, the one that comes first here is the outer.
_OUTER_FIRST = (Kind.STEP, Kind.PHASE, Kind.RANGE, Kind.MODULE, Kind.PYTHON, Kind.OPERATOR, Kind.COLLECTIVE)
_DEPTH = np.full(256, len(_OUTER_FIRST), np.uint8)
_DEPTH[list(_OUTER_FIRST)] = range(len(_OUTER_FIRST))


class Nesting:
    """Arguments and results are indexed as `events.rows` is."""

    def __init__(self, events: EventList) -> None:
        rows = events.rows
        keys = _DEPTH[rows["kind"]], -rows["duration_ns"], rows["start_unix_ns"], rows["thread"]
        self.order = np.lexsort(keys).astype(np.int32)
        """The rows by thread and start, each before those inside it."""
        starts = rows["start_unix_ns"][self.order]
        ends = starts + rows["duration_ns"][self.order]
        edges = [0, *(np.flatnonzero(np.diff(rows["thread"][self.order])) + 1).tolist(), len(rows)]
        stops = np.empty(len(rows), np.int32)
        for first, last in pairwise(edges):
            stops[first:last] = first + np.searchsorted(starts[first:last], ends[first:last])
        self._stops = np.maximum(stops, np.arange(1, len(rows) + 1, dtype=np.int32))

    def innermost(self, containers: Mask) -> Ints:
        """For each row, the innermost other row of `containers` in which it starts, or NOWHERE."""
        count = len(self.order)
        places = np.flatnonzero(containers[self.order] & (self._stops > np.arange(1, count + 1)))
        # From edges[i] on, rows are inside owners[i].
        edges, owners = array("i", [0]), array("i", [NOWHERE])
        open_stops, open_rows = [count + 1], [NOWHERE]
        columns = places.astype(np.int32), self._stops[places], self.order[places]
        for place, stop, row in zip(*(column.data for column in columns), strict=True):
            while open_stops[-1] <= place:
                edges.append(open_stops.pop())
                open_rows.pop()
                owners.append(open_rows[-1])
            edges.append(place + 1)
            owners.append(row)
            open_stops.append(stop)
            open_rows.append(row)
        edges.extend(open_stops[:0:-1])
        owners.extend(open_rows[-2::-1])
        lengths = np.diff(np.maximum.accumulate(np.asarray(edges)), append=count)
        return self._by_row(np.repeat(np.asarray(owners), lengths))

    def within(self, containers: Mask) -> Mask:
        """The containers, and all that starts inside any of them."""
        reach = np.maximum.accumulate(np.where(containers[self.order], self._stops, 0))
        return self._by_row(reach > np.arange(len(reach))).astype(np.bool_)

    def sum_inside(self, values: Ints) -> Ints:
        """For each row, its own value and those of all rows inside it."""
        running = np.concatenate([[0], np.cumsum(values[self.order], dtype=np.int64)])
        return self._by_row(running[self._stops] - running[:-1])

    def _by_row(self, in_order: Ints | Mask) -> Ints:
        values = np.empty_like(in_order)
        values[self.order] = in_order
        return values  # type: ignore[return-value]


def inherit(values: Ints, parents: Ints) -> Ints:
    """`values`, with each 0 replaced by the nearest ancestor's that is not 0."""
    values, parents = values.copy(), parents.copy()
    waiting = np.flatnonzero((values == 0) & (parents != NOWHERE))
    while len(waiting):  # each round doubles the distance covered
        above = parents[waiting]
        values[waiting], parents[waiting] = values[above], parents[above]
        waiting = waiting[(values[waiting] == 0) & (parents[waiting] != NOWHERE)]
    return values


def of_parent(values: Ints, parents: Ints) -> Ints:
    """Each row's parent's value, or 0 where it has none."""
    return np.where(parents == NOWHERE, 0, values[parents])


def last_with_link(events: EventList, candidates: Mask, links: Ints) -> Ints:
    """For each link, the row of `candidates` that has it and starts last, or NOWHERE."""
    rows = np.flatnonzero(candidates & (events.rows["link"] >= 0))
    if not len(rows):
        return np.full(len(links), NOWHERE)
    rows = rows[np.lexsort((events.rows["start_unix_ns"][rows], events.rows["link"][rows]))]
    known = events.rows["link"][rows]
    places = np.searchsorted(known, links, side="right") - 1
    return np.where(known[places] == links, rows[places], NOWHERE)
