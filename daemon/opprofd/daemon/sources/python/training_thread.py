"""Which thread runs the training loop. It is mostly the main one, and the choice must not flicker."""

from collections import Counter
from collections.abc import Mapping

from opprofd.analysis.classify.matching import is_marked
from opprofd.analysis.classify.phases import inner_phase_of
from opprofd.analysis.classify.rules import Mark, Phase
from opprofd.analysis.window.stacks import Stack
from opprofd.daemon.sources.python.thread_ids import PythonThread

# A thread that only runs a model may be evaluating or preprocessing beside the one that trains.
_EVIDENCE = {Phase.BACKWARD: 10, Phase.OPTIMIZER: 10, Phase.FORWARD: 1}
_DECAY = 0.8
_MARGIN = 3
# The main thread only supervises if it uses less than this share of the busiest thread's CPU time.
_PARKED_SHARE = 0.02
# One that is only starved of the GIL is still seen to move.
_PARKED_STACKS = 2
_BUSY_NS = 50_000_000
_THREAD_START_FRAMES = 4


class TrainingThread:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._chosen: PythonThread | None = None
        self._scores: dict[PythonThread, float] = {}
        self._main_has_worked = False

    def choose(
        self, samples: Mapping[PythonThread, Counter[Stack]], cpu_ns: Mapping[int, int]
    ) -> PythonThread | None:
        if not samples:
            return None
        self._scores = {
            thread: _DECAY * self._scores.get(thread, 0) + _evidence(stacks)
            for thread, stacks in samples.items()
        }
        best = max(self._scores, key=self._scores.__getitem__)
        if self._scores[best] == 0:
            self._chosen = self._choose_by_cpu(samples, cpu_ns)
        elif self._chosen is None or self._scores[best] > _MARGIN * self._scores.get(self._chosen, 0):
            self._chosen = best
        return self._chosen

    def _choose_by_cpu(
        self, samples: Mapping[PythonThread, Counter[Stack]], cpu_ns: Mapping[int, int]
    ) -> PythonThread:
        """For a loop that shows no framework's frames, as with NumPy and JAX."""
        busiest = max(samples, key=lambda thread: (cpu_ns.get(thread.tid, 0), samples[thread].total()))
        main = next((thread for thread in samples if thread.tid == self._pid), None)
        most_ns = cpu_ns.get(busiest.tid, 0)
        if main is not None:
            used_cpu = cpu_ns.get(self._pid, 0) > max(most_ns, _BUSY_NS) * _PARKED_SHARE
            working = used_cpu or len(samples[main]) > _PARKED_STACKS or any(map(_is_in_loop, samples[main]))
            joining = all(is_marked(Mark.THREAD_JOIN, *stack[-2:]) for stack in samples[main])
            self._main_has_worked = (self._main_has_worked or working) and not joining
            if self._main_has_worked and self._chosen in (None, main):
                return main
            if working and busiest == main and most_ns > _BUSY_NS:
                return main
        if self._chosen is not None and self._chosen in samples and self._chosen != main:
            return self._chosen
        return busiest if main is None or most_ns > _BUSY_NS else main


def _evidence(stacks: Counter[Stack]) -> int:
    return sum(
        count * _EVIDENCE.get(inner_phase_of(stack), 0)
        for stack, count in stacks.items()
        if not is_marked(Mark.STEP_THREAD, *stack[:_THREAD_START_FRAMES])
    )


def _is_in_loop(stack: Stack) -> bool:
    """In a framework, or waiting for the batch that another thread prepares."""
    return is_marked(Mark.QUEUE_GET, *stack[-2:]) or inner_phase_of(stack) != Phase.OTHER
