"""Linking PyTorch's backward operators to their forward ones.

Both carry a sequence number, which each thread counts for itself. A backward operator also names its forward
thread, but by a number of PyTorch's own; the `fwdbwd` flows tell which thread of the trace that is.
"""

from decimal import Decimal

import numpy as np

from opprofd.analysis.traces.event_list import EventList
from opprofd.analysis.traces.events import ABSENT, MAX_TIME_NS, Ints, Kind
from opprofd.analysis.traces.read.records import Record

_SEQUENCE_BITS = 40
_SEQUENCE_MASK = (1 << _SEQUENCE_BITS) - 1
_THREAD_MASK = 2**22 - 1
_MAX_FORWARD_THREADS = 256
"""DataParallel starts threads for every step. Beyond this many, only flows link them."""


def sequence_key(forward_thread: int, sequence: int) -> int:
    return (forward_thread & _THREAD_MASK) << _SEQUENCE_BITS | sequence & _SEQUENCE_MASK


class AutogradLinks:
    def __init__(self) -> None:
        self._forward_threads: dict[int | str, int] = {}
        self._backward_starts: dict[int | str, tuple[int, Decimal]] = {}

    def add_flow(self, record: Record, thread: int) -> None:
        if record.ph == "s":
            self._forward_threads[record.id] = thread
        elif record.ts is not None and record.ts.is_finite() and record.ts.copy_abs() < MAX_TIME_NS:
            self._backward_starts[record.id] = thread, record.ts

    def resolve(self, events: EventList) -> None:
        """Turns each operator's `sequence_key` into one that holds its forward thread's index."""
        links, threads = events.rows["link"], events.rows["thread"]
        linked = events.of_kind(Kind.OPERATOR) & (links != ABSENT)
        forward = np.flatnonzero(linked & ~events.rows["backward"])
        backward = np.flatnonzero(linked & events.rows["backward"])
        forward_sequences = links[forward] & _SEQUENCE_MASK
        links[forward] = threads[forward].astype(np.int64) << _SEQUENCE_BITS | forward_sequences
        torch_threads, which = np.unique(links[backward] >> _SEQUENCE_BITS, return_inverse=True)
        sequences = links[backward] & _SEQUENCE_MASK
        by_flow = self._threads_by_flow(events, backward)
        found = np.array([by_flow.get(number, ABSENT) for number in torch_threads.tolist()], np.int64)
        for index in np.flatnonzero(found == ABSENT)[:_MAX_FORWARD_THREADS]:
            # With no flow, the forward thread is the one that used most of these sequence numbers.
            users = threads[forward][np.isin(forward_sequences, sequences[which == index])]
            found[index] = np.bincount(users).argmax() if len(users) else ABSENT
        links[backward] = np.where(found[which] == ABSENT, ABSENT, found[which] << _SEQUENCE_BITS | sequences)

    def _threads_by_flow(self, events: EventList, backward: Ints) -> dict[int, int]:
        rows = events.rows[backward]
        places = zip(rows["thread"].tolist(), rows["start_unix_ns"].tolist(), strict=True)
        torch_thread_at = dict(zip(places, (rows["link"] >> _SEQUENCE_BITS).tolist(), strict=True))
        found = {}
        for flow, (thread, start_us) in self._backward_starts.items():
            number = torch_thread_at.get((thread, int(start_us * 1000)))
            if number is not None and flow in self._forward_threads:
                found[number] = self._forward_threads[flow]
        return found
