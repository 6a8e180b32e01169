"""The totals of a live view, in bounded memory. A recording of the same windows gives them in full."""

from collections import deque

from opprofd.analysis.window import ProcessKey, process_key
from opprofd.analysis.window.jobs import JobKey, job_of
from opprofd.analysis.window.merge import WindowSum
from opprofd.analysis.window.trim import longest_table, trimmed
from opprofd.protos.v1.common_pb2 import ROLE_TRAINER, ROLE_WORKER, Process
from opprofd.protos.v1.window_pb2 import Window

EARLIER_WORKERS = "(earlier workers)"


class _BoundedSum:
    def __init__(self, most_rows: int) -> None:
        self.sum = WindowSum()
        self._most_rows = most_rows
        self._rows_at_most = 0

    def add(self, window: Window) -> None:
        """Trims seldom, since that takes as long as adding every row again."""
        self.sum.add(window)
        self._rows_at_most += longest_table(window)
        if self._rows_at_most > 3 * self._most_rows:
            total = self.sum.window()
            if longest_table(total) > 2 * self._most_rows:
                total, self.sum = trimmed(total, self._most_rows), WindowSum()
                self.sum.add(total)
            self._rows_at_most = longest_table(total)


class RunningTotals:
    """One merged window for each process, and for each host one that holds a job's workers that ended long ago."""

    def __init__(self, most_rows: int = 10_000, ended_workers: int = 256) -> None:
        self._most_rows = most_rows
        self._ended_workers = ended_workers
        self._sums: dict[ProcessKey, _BoundedSum] = {}
        self._ended: deque[ProcessKey] = deque()
        self._job_numbers: dict[JobKey, int] = {}

    def add(self, window: Window) -> None:
        self._sum_of(window).add(window)
        if window.last and window.process.role != ROLE_TRAINER:
            self._ended.append(process_key(window))
            if len(self._ended) > self._ended_workers and (
                oldest := self._sums.pop(self._ended.popleft(), None)
            ):
                self._add_to_earlier_workers(oldest.sum.window())

    def windows(self) -> list[Window]:
        return [self._sums[key].sum.window() for key in sorted(self._sums)]

    def _sum_of(self, window: Window) -> _BoundedSum:
        key = process_key(window)
        if key not in self._sums:
            self._sums[key] = _BoundedSum(self._most_rows)
        return self._sums[key]

    def _add_to_earlier_workers(self, total: Window) -> None:
        job = job_of(total)
        # In place of a start time, a number for each job keeps their rows apart.
        number = self._job_numbers.setdefault(job, len(self._job_numbers))
        total.process.CopyFrom(Process(name=EARLIER_WORKERS, role=ROLE_WORKER, start_ticks=number))
        if job.id:
            total.process.job.id, total.process.job.user = job
        python = total.python
        for rows in (
            python.stacks,
            python.gil_stacks,
            total.native.lines,
            total.host_figures.threads,
            total.waits,
        ):
            for row in rows:
                row.tid = 0  # so that the same work of different workers shares a row
        self._sum_of(total).add(total)
