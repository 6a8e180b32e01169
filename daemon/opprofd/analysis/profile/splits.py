"""A report for each thread or traced step. Sampled operators are kept by neither, so these have none."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from opprofd.analysis.profile import Profile
from opprofd.analysis.profile.trace_file import narrowed
from opprofd.analysis.report import Report, build_report
from opprofd.analysis.traces import EventList, Kind, summarize
from opprofd.analysis.traces.events import GPU_KINDS, Mask
from opprofd.analysis.window.merge import WindowSum
from opprofd.protos.v1.window_pb2 import Window


class SplitKey(NamedTuple):
    host: str
    pid: int
    tid: int
    name: str


def traced_by_thread(profile: Profile) -> dict[SplitKey, Report]:
    """The busiest first. A thread has the GPU work that it launched."""
    sums: dict[SplitKey, WindowSum] = defaultdict(WindowSum)
    for _, delivered, events in profile.captures():
        for index, window in _split(events):
            thread = events.threads[index]
            sums[SplitKey(delivered.host, delivered.process.pid, thread.tid, thread.name)].add(window)
    totals = {key: total.window() for key, total in sums.items()}
    busiest = sorted(totals, key=lambda key: -sum(row.self_ns for row in totals[key].traced.operators))
    return {key: build_report([totals[key]]) for key in busiest}


def _split(events: EventList) -> Iterator[tuple[int, Window]]:
    threads, steps = events.rows["thread"], events.of_kind(Kind.STEP)
    for index in np.unique(threads[events.of_kind(Kind.OPERATOR, Kind.RANGE, Kind.LAUNCH)]).tolist():
        yield index, _summary(events, (threads == index) | steps)


def _summary(events: EventList, chosen: Mask) -> Window:
    """Of the chosen events on the CPU, and of the GPU work that those launched, whenever it ran."""
    links, on_gpu = events.rows["link"], events.of_kind(*GPU_KINDS)
    launched = np.isin(links, links[chosen & events.of_kind(Kind.LAUNCH)])
    return summarize(narrowed(events, np.where(on_gpu, launched, chosen)))


def traced_by_step(profile: Profile) -> Iterator[Report]:
    for _, _, events in profile.captures():
        starts = events.rows["start_unix_ns"]
        ends = starts + events.rows["duration_ns"]
        for step in np.flatnonzero(events.of_kind(Kind.STEP)).tolist():
            # Python calls that began earlier stay, since they give the operators their stacks.
            around = events.of_kind(Kind.PYTHON) & (ends > starts[step])
            window = _summary(events, (starts < ends[step]) & (around | (starts >= starts[step])))
            if window.traced.calls:
                yield build_report([window])


def sampled_by_thread(profile: Profile) -> dict[SplitKey, Report]:
    """Python stacks and lines, the training threads first."""
    windows: dict[SplitKey, Window] = {}
    for total in profile.totals:
        for row in sorted(total.python.stacks, key=lambda row: (not row.training, row.thread, row.tid)):
            key = SplitKey(total.host, total.process.pid, row.tid, row.thread)
            if key not in windows:
                windows[key] = Window(host=total.host, process=total.process, stack_table=total.stack_table)
            rows = windows[key].python.stacks
            rows.append(row)
            rows[-1].training = True  # or its lines would be left out
    return {key: build_report([window]) for key, window in windows.items()}
