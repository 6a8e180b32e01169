"""What has come from one process's agent since its last window, and the status that sums it up."""

import time
from dataclasses import dataclass, field

from opprofd.analysis.merge import merge_all
from opprofd.analysis.stacks import decode_stacks
from opprofd.analysis.windows import Draft, add_duration
from opprofd.daemon.sources.base import now_ns
from opprofd.daemon.sources.trace.messages import Steps as StepRows
from opprofd.protos.v1.window_pb2 import Steps, Window

MAX_STEP_SERIES = 2000
_MAX_STEP_TOTAL_NS = 2**62


@dataclass
class Ledger:
    steps: Steps = field(default_factory=Steps)
    captures: list[Window] = field(default_factory=list)
    opened: int = 0
    failed: int = 0
    dropped: int = 0
    cpu_ns: int = 0
    problem: tuple[str, str] | None = None
    """The latest cause and remedy."""
    remark: str = ""
    """Worth knowing, though nothing is wrong."""

    def add_steps(self, message: StepRows) -> None:
        steps, offset_ns = self.steps, now_ns() - time.time_ns()
        for end_unix_ns, duration_ns, reader_ns, traced in message.rows:
            if max(steps.counted.total_ns, steps.reader.total_ns) > _MAX_STEP_TOTAL_NS:
                return
            add_duration(steps.counted, duration_ns)
            if traced:
                add_duration(steps.traced, duration_ns)
            if reader_ns is not None:
                add_duration(steps.reader, reader_ns)
            if len(steps.step_series) < MAX_STEP_SERIES:
                steps.step_series.add(
                    end_unix_ns=end_unix_ns + offset_ns, duration_ns=duration_ns, traced=traced
                )

    def write(self, draft: Draft) -> None:
        if self.steps.counted.count:
            draft.window.steps.MergeFrom(self.steps)
        if not self.captures:
            return
        total = self.captures[0] if len(self.captures) == 1 else merge_all(self.captures)
        traced = draft.window.traced
        traced.CopyFrom(total.traced)
        stacks = decode_stacks(total.stack_table)
        for call in traced.calls:
            call.stack = draft.stacks.index(stacks[call.stack])
        for kernel in traced.kernels:
            kernel.stack = draft.stacks.index(stacks[kernel.stack])
        del traced.capture_series[:]
        traced.capture_series.extend(row for window in self.captures for row in window.traced.capture_series)
