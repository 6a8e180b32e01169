"""The GPU's work: which call launched each piece, and how busy it kept the device."""

import re

import numpy as np

from opprofd.analysis.classify.matching import meaning_of
from opprofd.analysis.classify.rules import KERNEL, Phase
from opprofd.analysis.traces.event_list import EventList
from opprofd.analysis.traces.events import GPU_KINDS, Ints, Kind, Mask
from opprofd.analysis.traces.nesting import NOWHERE, last_with_link, of_parent
from opprofd.analysis.traces.summary.sites import Sites
from opprofd.protos.v1.traced_pb2 import GpuTime

CUDA_GRAPH = "(CUDA graph)"
UNATTRIBUTED = "(unattributed)"
KERNELS_WITHOUT_LAUNCHES = "kernels without launches"
LAUNCHES_WITHOUT_KERNELS = "launches without kernels"

_GRAPH_LAUNCH = re.compile(r"(cuda|cu|hip)GraphLaunch")
_KERNEL_LAUNCH = re.compile(r"(cuda|cu|hip)\w*Launch(Cooperative)?Kernel|(cuda|cu|hip)GraphLaunch")


def communication_kernels(events: EventList) -> Mask:
    return events.where(lambda name: meaning_of(KERNEL, name).phase == Phase.COMMUNICATION, Kind.KERNEL)


class Launches:
    """Columns with an entry for each kernel, copy and memset: rows of the event list, or NOWHERE."""

    def __init__(self, events: EventList, sites: Sites) -> None:
        self._events = events
        self.work = np.flatnonzero(events.of_kind(*GPU_KINDS))
        self.launch = last_with_link(events, events.of_kind(Kind.LAUNCH), events.rows["link"][self.work])
        launched = self.launch != NOWHERE
        self.replayed = launched & events.named(_GRAPH_LAUNCH, Kind.LAUNCH)[self.launch]
        """A graph's kernels share one launch, and the operator around it is not theirs."""
        self.operator = np.where(launched & ~self.replayed, sites.operator[self.launch], NOWHERE)
        self.stack = of_parent(sites.stack, np.where(self.operator == NOWHERE, self.launch, self.operator))

    def operator_names(self) -> Ints:
        """Indices for `operator_name`."""
        placeholders = np.where(self.replayed, len(self._events.strings), len(self._events.strings) + 1)
        return np.where(self.operator == NOWHERE, placeholders, self._events.rows["name"][self.operator])

    def operator_name(self, index: int) -> str:
        strings = self._events.strings
        return strings[index] if index < len(strings) else (CUDA_GRAPH, UNATTRIBUTED)[index - len(strings)]

    def losses(self) -> dict[str, int]:
        events = self._events
        expected = events.rows["link"][events.named(_KERNEL_LAUNCH, Kind.LAUNCH)]
        is_kernel = events.rows["kind"][self.work] == Kind.KERNEL
        return {
            KERNELS_WITHOUT_LAUNCHES: int((is_kernel & (self.launch == NOWHERE)).sum()),
            LAUNCHES_WITHOUT_KERNELS: int((~np.isin(expected, events.rows["link"][self.work])).sum()),
        }


def gpu_time(events: EventList) -> GpuTime | None:
    """A device is idle between its first and last work, whenever none of its streams has any."""
    work = np.flatnonzero(events.of_kind(*GPU_KINDS))
    if not len(work):
        return None
    threads = events.rows["thread"][work]
    keys = events.thread_field("part")[threads], events.thread_field("device")[threads]
    order = np.lexsort((events.rows["start_unix_ns"][work], *keys))
    edges = np.flatnonzero(np.diff(keys[0][order]) | np.diff(keys[1][order])) + 1
    communicating, kernels = communication_kernels(events), events.of_kind(Kind.KERNEL)
    sums = [0] * 5
    for rows in np.split(work[order], edges):
        starts = events.rows["start_unix_ns"][rows]
        ends = starts + events.rows["duration_ns"][rows]
        subsets = slice(None), kernels[rows], kernels[rows] & ~communicating[rows], communicating[rows]
        busy, any_kernel, compute, communication = (_covered(starts[some], ends[some]) for some in subsets)
        idle = int(ends.max() - starts[0]) - busy
        figures = busy, idle, compute, communication, compute + communication - any_kernel
        sums = [min(total + figure, 2**62) for total, figure in zip(sums, figures, strict=True)]
    return GpuTime(
        **dict(zip(("busy_ns", "idle_ns", "compute_ns", "communication_ns", "overlap_ns"), sums, strict=True))
    )


def _covered(starts: Ints, ends: Ints) -> int:
    """The length of the union of intervals that are ordered by start."""
    if not len(starts):
        return 0
    reach = np.maximum.accumulate(ends)
    return int(reach[-1] - starts[0] - np.maximum(starts[1:] - reach[:-1], 0).sum())
