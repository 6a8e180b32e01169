"""What a window holds about the one thread that its breakdown is of."""

from collections import Counter
from functools import cached_property

from opprofd.analysis.window.stacks import Stack, decode_stacks
from opprofd.common.grouping import sum_by_key
from opprofd.protos.v1.python_pb2 import PythonStack
from opprofd.protos.v1.window_pb2 import Window

_MAIN_THREAD = "MainThread"


class Thread:
    """The training thread, or else the main one."""

    def __init__(self, window: Window) -> None:
        self.window = window
        self.stacks = decode_stacks(window.stack_table)
        training = sum_by_key((row.tid, row.wall_ns) for row in window.python.stacks if row.training)
        self.tid = max(training, key=lambda tid: (tid != 0, training[tid], tid), default=window.process.pid)
        """0 where the kernel's id for it is not known."""
        self.wall_ns: Counter[Stack] = Counter()
        """By py-spy, whatever the thread's state. The samples that failed are not in it."""
        rows = [row for row in window.python.stacks if self._is_own(row, bool(training))]
        sampled_ns, samples = sum(row.wall_ns for row in rows), sum(row.samples for row in rows)
        scale = min(1.0, self._read_ns() / sampled_ns) if sampled_ns > 0 else 0.0
        for row in rows:
            if row.wall_ns > 0:
                self.wall_ns[self.stacks[row.stack]] += round(row.wall_ns * scale)
        self.period_ns = self.wall_ns.total() / max(1, samples)

    def _is_own(self, row: PythonStack, trains: bool) -> bool:
        if row.tid:
            return row.tid == self.tid
        return row.training if trains else row.thread == _MAIN_THREAD

    def _read_ns(self) -> float:
        """A window shares the time of a few failed samples out among the others, which is undone here."""
        statuses = [status for status in self.window.sources if status.name == "python"]
        read, failed = sum(row.samples for row in statuses), sum(row.failed for row in statuses)
        return self.window.duration_ns * (read / (read + failed) if read > 0 and failed > 0 else 1)

    @cached_property
    def kernel_ns(self) -> tuple[int, int, int] | None:
        """How long it ran, waited for a core and slept. They sum to no more than the window."""
        figures = self.window.host_figures
        rows = [row for row in figures.threads if row.tid == self.tid]
        observed_ns = min(figures.observed_ns, self.window.duration_ns)
        if not self.tid or not rows or observed_ns <= 0:
            return None
        run_ns = max(0, min(sum(row.cpu_ns for row in rows), observed_ns))
        queue_ns = max(0, min(sum(row.run_queue_ns for row in rows), observed_ns - run_ns))
        return run_ns, queue_ns, observed_ns - run_ns - queue_ns
