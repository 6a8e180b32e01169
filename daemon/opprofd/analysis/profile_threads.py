"""A report for each thread. Sampled operators are not kept by thread, so these have only traced ones."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from opprofd.analysis.loading_traces import narrowed
from opprofd.analysis.merge import WindowSum
from opprofd.analysis.profile import Profile
from opprofd.analysis.report import Report, build_report
from opprofd.analysis.traces import EventList, Kind, summarize
from opprofd.analysis.traces.events import GPU_KINDS
from opprofd.protos.v1.window_pb2 import Window


class ThreadKey(NamedTuple):
    host: str
    pid: int
    tid: int
    name: str


def traced_by_thread(profile: Profile) -> dict[ThreadKey, Report]:
    """The busiest first. A thread has the GPU work that it launched."""
    sums: dict[ThreadKey, WindowSum] = defaultdict(WindowSum)
    for _, delivered, events in profile.captures():
        for index, window in _split(events):
            thread = events.threads[index]
            sums[ThreadKey(delivered.host, delivered.process.pid, thread.tid, thread.name)].add(window)
    totals = {key: total.window() for key, total in sums.items()}
    busiest = sorted(totals, key=lambda key: -sum(row.self_ns for row in totals[key].traced.operators))
    return {key: build_report([totals[key]]) for key in busiest}


def _split(events: EventList) -> Iterator[tuple[int, Window]]:
    rows = events.rows
    steps, on_gpu, launches = (
        events.of_kind(Kind.STEP),
        events.of_kind(*GPU_KINDS),
        events.of_kind(Kind.LAUNCH),
    )
    for index in np.unique(rows["thread"][events.of_kind(Kind.OPERATOR, Kind.RANGE, Kind.LAUNCH)]).tolist():
        own = rows["thread"] == index
        launched = on_gpu & np.isin(rows["link"], rows["link"][own & launches])
        yield index, summarize(narrowed(events, own | launched | steps))


def sampled_by_thread(profile: Profile) -> dict[ThreadKey, Report]:
    """Python stacks and lines, the training threads first."""
    windows: dict[ThreadKey, Window] = {}
    for total in profile.totals:
        for row in sorted(total.python.stacks, key=lambda row: (not row.training, row.thread, row.tid)):
            key = ThreadKey(total.host, total.process.pid, row.tid, row.thread)
            if key not in windows:
                windows[key] = Window(host=total.host, process=total.process, stack_table=total.stack_table)
            rows = windows[key].python.stacks
            rows.append(row)
            rows[-1].training = True  # or its lines would be left out
    return {key: build_report([window]) for key, window in windows.items()}
