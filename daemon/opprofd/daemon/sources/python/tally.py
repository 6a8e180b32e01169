"""From samples to a window's rows: weights, the CPU estimate and the row cap."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer

from opprofd.analysis.classify.matching import is_marked
from opprofd.analysis.classify.phases import phase_of
from opprofd.analysis.classify.rules import Mark
from opprofd.analysis.window import OTHER
from opprofd.analysis.window.stacks import Frame, Stack, StackInterner
from opprofd.common.grouping import sum_by_key
from opprofd.common.text import storable
from opprofd.daemon.sources.python.formats import ThreadKey, ThreadSamples
from opprofd.daemon.sources.python.thread_ids import PythonThread
from opprofd.protos.v1.python_pb2 import PythonStack

MOST_ROWS = 512
OTHER_STACK = (Frame(OTHER, "", 0),)
_OTHER_THREADS = PythonThread(0, OTHER)


class _StackRow(NamedTuple):
    thread: PythonThread
    stack: Stack
    samples: int
    wall_ns: int
    cpu_ns: int | None


class StackTally:
    def __init__(self) -> None:
        self.samples: dict[PythonThread, Counter[Stack]] = defaultdict(Counter)
        self._wall_ns: dict[PythonThread, Counter[Stack]] = defaultdict(Counter)

    def add(
        self, recorded: Iterable[ThreadSamples], threads: Mapping[ThreadKey, PythonThread], each_ns: float
    ) -> None:
        for key, stacks, series in recorded:
            samples, wall_ns = self.samples[threads[key]], self._wall_ns[threads[key]]
            for index, count in Counter(series).items():
                samples[stacks[index]] += count
                wall_ns[stacks[index]] += int(count * each_ns)

    def phases(self, thread: PythonThread) -> Counter[str]:
        """A torn read loses the outer frames, which tell the phase. The whole stacks share its time."""
        stacks = self._wall_ns[thread]
        total_ns = stacks.total()
        roots = sum_by_key((_root(stack), ns) for stack, ns in stacks.items())
        usual = {root for root, ns in roots.items() if 2 * ns > total_ns} or set(roots)
        whole = sum_by_key((phase_of(stack), ns) for stack, ns in stacks.items() if _root(stack) in usual)
        whole_ns = max(sum(whole.values()), 1)
        return Counter({phase: ns * total_ns // whole_ns for phase, ns in whole.items()})

    def write(
        self,
        table: RepeatedCompositeFieldContainer[PythonStack],
        interner: StackInterner,
        training: PythonThread | None,
        cpu_ns: Mapping[int, int],
    ) -> None:
        """The training thread's rows are the last to be cut, then those that used CPU."""
        rows = [row for thread in self.samples for row in self._rows(thread, cpu_ns.get(thread.tid))]
        rows.sort(key=lambda row: (row.thread != training, -(row.cpu_ns or 0), -row.wall_ns))
        cut = rows[MOST_ROWS:]
        rests = (
            _sum_up(training or _OTHER_THREADS, [row for row in cut if row.thread == training]),
            _sum_up(_OTHER_THREADS, [row for row in cut if row.thread != training]),
        )
        for row in (*rows[:MOST_ROWS], *(rest for rest in rests if rest.samples)):
            table.add(
                tid=row.thread.tid,
                thread=storable(row.thread.name),
                training=row.thread == training,
                stack=interner.index(row.stack),
                samples=row.samples,
                wall_ns=row.wall_ns,
                cpu_ns=row.cpu_ns,
            )

    def _rows(self, thread: PythonThread, cpu_ns: int | None) -> list[_StackRow]:
        wall_ns = self._wall_ns[thread]
        shares = {} if cpu_ns is None else share_cpu(cpu_ns, wall_ns)
        return [
            _StackRow(thread, stack, count, wall_ns[stack], shares.get(stack))
            for stack, count in self.samples[thread].items()
        ]


def _root(stack: Stack) -> tuple[str, str] | None:
    return (stack[0].function, stack[0].file) if stack else None


def share_cpu(cpu_ns: int, wall_ns: Mapping[Stack, int]) -> dict[Stack, int]:
    """By wall time, over the stacks that are not known to be waits. None gets more than its wall time."""
    running = {stack: ns for stack, ns in wall_ns.items() if not is_marked(Mark.BLOCKED, *stack[-1:])}
    load = min(1.0, cpu_ns / max(1, sum(running.values())))
    return {stack: int(running.get(stack, 0) * load) for stack in wall_ns}


def _sum_up(thread: PythonThread, rows: list[_StackRow]) -> _StackRow:
    known_ns = [row.cpu_ns for row in rows if row.cpu_ns is not None]
    samples, wall_ns = sum(row.samples for row in rows), sum(row.wall_ns for row in rows)
    return _StackRow(thread, OTHER_STACK, samples, wall_ns, sum(known_ns) if known_ns else None)
