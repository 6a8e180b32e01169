"""Making perf copy more of a process's stacks, when what it does copy gives no operator or no line."""

import re
import time

from opprofd.daemon.linux import procfs
from opprofd.daemon.sources.native.perf.event import DEEP_STACK_BYTES, USUAL_STACK_BYTES
from opprofd.daemon.sources.native.sampler import SampleSink
from opprofd.daemon.sources.native.unwind.walk import Snapshot

_PRIVATE_MEMORY = re.compile(rb"^(\w+)-(\w+) rw-p 0+ 00:00 0 ", re.MULTILINE)
_TOLERABLY_UNNAMED = 0.01
_STRAY_WITHOUT_LINE = 2
_MOST_WAIT_PER_COST = 512


class CopySize:
    def __init__(self, sink: SampleSink) -> None:
        self.stack_bytes = USUAL_STACK_BYTES
        self._sink = sink
        self._next_touch_ns, self._wait_per_cost = 0, 1
        self._without_line = 0

    def missed_the_line(self, snapshot: Snapshot) -> None:
        """The copy held an operator, but no Python frame."""
        if not snapshot.cut:
            self._touch(snapshot)
            return
        self._without_line += 1
        if self._without_line > _STRAY_WITHOUT_LINE:
            self.stack_bytes = DEEP_STACK_BYTES

    def fell_short(self, snapshot: Snapshot) -> None:
        tally = self._sink.tally
        if snapshot.cut:
            if tally.unnamed > 2 + _TOLERABLY_UNNAMED * tally.samples:
                self.stack_bytes = DEEP_STACK_BYTES
        else:
            self._touch(snapshot)

    def _touch(self, snapshot: Snapshot) -> None:
        if time.monotonic_ns() >= self._next_touch_ns:
            began_ns = time.thread_time_ns()
            _touch_stack(self._sink.space.pid, snapshot.sp)
            self._wait_per_cost = min(2 * self._wait_per_cost, _MOST_WAIT_PER_COST)
            self._next_touch_ns = (
                time.monotonic_ns() + (time.thread_time_ns() - began_ns) * self._wait_per_cost
            )


def _touch_stack(pid: int, sp: int) -> None:
    """Reads the stack above `sp`, since perf's copy ends at the first page that nobody has touched.

    The kernel then maps its shared page of zeros there, which changes nothing for the job.
    """
    for start, end in _PRIVATE_MEMORY.findall(procfs.read(pid, "maps")):
        if int(start, 16) <= sp < int(end, 16):
            procfs.read_memory(pid, sp, min(DEEP_STACK_BYTES, int(end, 16) - sp))
