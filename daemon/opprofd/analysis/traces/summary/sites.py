"""Where each event came from: its Python stack, its module and its phase."""

import numpy as np

from opprofd.analysis.classify import rules
from opprofd.analysis.classify.matching import meaning_of
from opprofd.analysis.classify.phases import phase_of
from opprofd.analysis.classify.rules import OPERATOR, RANGE, Phase
from opprofd.analysis.traces.event_list import EventList
from opprofd.analysis.traces.events import Ints, Kind, Mask
from opprofd.analysis.traces.nesting import NOWHERE, Nesting, inherit, last_with_link, of_parent
from opprofd.analysis.window.stacks import Stack

MAX_FRAMES = 256
"""A deeper stack keeps its innermost frames."""

PHASES = ("", *rules.PHASES)


def ranges_of(events: EventList, phase: str) -> Mask:
    return events.where(lambda name: meaning_of(RANGE, name).phase == phase, Kind.PHASE, Kind.RANGE)


def _operators_of(events: EventList, phase: str) -> Mask:
    return events.where(lambda name: meaning_of(OPERATOR, name).phase == phase, Kind.OPERATOR)


class Sites:
    """Columns beside `events.rows`. Whatever runs in a backward operator has its forward operator's site."""

    def __init__(self, events: EventList, nesting: Nesting) -> None:
        self._events, self._nesting = events, nesting
        self._extensions: list[tuple[int, int]] = []
        """Stacks beyond `events.stacks`: each is another stack and one more frame."""
        rows, operators = events.rows, events.of_kind(Kind.OPERATOR)
        self.operator = nesting.innermost(operators)
        """The row of the operator around each row, or NOWHERE."""
        self.stack = inherit(np.where(events.of_kind(Kind.PYTHON), 0, rows["stack"]), self.operator)
        self.stack = np.where(self.stack, self.stack.astype(np.int32), self._python_stacks())
        self.module = inherit(rows["module"], self.operator)
        """An index into `events.strings`."""
        around = of_parent(rows["name"], nesting.innermost(events.of_kind(Kind.MODULE)))
        self.module = np.where(self.module, self.module, around)
        self.phase = self._phases()
        """An index into PHASES."""
        self._charge_backward_to_forward()

    def frames(self, stack: int) -> Stack:
        """The frames for a value of the `stack` column."""
        known = self._events.stacks
        inner_first: list[Stack] = []
        while stack >= len(known) and len(inner_first) < MAX_FRAMES:
            stack, own = self._extensions[stack - len(known)]
            inner_first.append(known[own])
        if stack < len(known):
            inner_first.append(known[stack])
        return tuple(frame for part in reversed(inner_first) for frame in part)[-MAX_FRAMES:]

    def _python_stacks(self) -> Ints:
        events, order = self._events, self._nesting.order
        calls = events.of_kind(Kind.PYTHON) & (events.rows["stack"] != 0)
        callers = self._nesting.innermost(calls)
        # Most Python calls reach no operator, and need no stack.
        served = events.of_kind(Kind.OPERATOR, Kind.LAUNCH).astype(np.int32)
        needed = order[(calls & (self._nesting.sum_inside(served) > 0))[order]]
        stacks = np.zeros(len(events) + 1, np.int32)  # the last one answers for NOWHERE
        view, first = stacks.data, len(events.stacks)
        numbers: dict[tuple[int, int], int] = {}
        columns = needed, callers[needed], events.rows["stack"][needed]
        for row, caller, own in zip(*(column.tolist() for column in columns), strict=True):
            view[row] = numbers.setdefault((view[caller], own), first + len(numbers))
        self._extensions = list(numbers)
        return stacks[callers]

    def _phases(self) -> Ints:
        """By the framework's own marks, and where there are none, by the Python stack."""
        events, within = self._events, self._nesting.within
        operators = events.of_kind(Kind.OPERATOR)
        has_node = operators & (events.rows["link"] >= 0)
        # Later ones win: an optimizer's closure runs forward and backward, and a dataset may call modules.
        marks = (
            (Phase.OPTIMIZER, ranges_of(events, Phase.OPTIMIZER)),
            (Phase.FORWARD, ranges_of(events, Phase.FORWARD) | events.of_kind(Kind.MODULE) | has_node),
            (Phase.OPTIMIZER, _operators_of(events, Phase.OPTIMIZER)),
            (Phase.DATA, ranges_of(events, Phase.DATA)),
            (Phase.BACKWARD, ranges_of(events, Phase.BACKWARD) | _operators_of(events, Phase.BACKWARD)),
            (Phase.BACKWARD, events.rows["backward"]),
            (Phase.COMMUNICATION, _operators_of(events, Phase.COMMUNICATION)),
            (Phase.COMMUNICATION, events.of_kind(Kind.COLLECTIVE)),
        )
        phases = np.zeros(len(events), np.uint8)
        for phase, marked in marks:
            if marked.any():
                phases[within(marked)] = PHASES.index(phase)
        unmarked = np.flatnonzero(operators & (phases == 0) & (self.stack != 0))
        stacks, which = np.unique(self.stack[unmarked], return_inverse=True)
        by_stack = [PHASES.index(phase_of(self.frames(stack))) for stack in stacks.tolist()]
        phases[unmarked] = np.array(by_stack, np.uint8)[which]
        phases[(phases <= PHASES.index(Phase.OTHER)) & self._with_gradients()] = PHASES.index(Phase.FORWARD)
        return phases

    def _with_gradients(self) -> Mask:
        """The operators that have a gradient named after them, as `matmul` has `matmul_grad`."""
        events = self._events
        gradients = np.unique(events.rows["name"][events.rows["backward"]]).tolist()
        stems = {events.strings[name].rstrip("_").removesuffix("_grad") for name in gradients}
        matches: Mask = np.array([name.rstrip("_") in stems for name in events.strings.values], np.bool_)
        return events.of_kind(Kind.OPERATOR) & matches.take(events.rows["name"])

    def _charge_backward_to_forward(self) -> None:
        events = self._events
        backward = events.rows["backward"]
        nodes = np.flatnonzero(backward)
        # Operators that made no node of the graph share the number of the next one that does.
        forward = last_with_link(
            events, events.of_kind(Kind.OPERATOR) & ~backward, events.rows["link"][nodes]
        )
        origin: Ints = np.zeros(len(events), np.int32)
        origin[nodes] = forward + 1
        origin = inherit(origin, self.operator) - 1
        charged = np.flatnonzero(origin != NOWHERE)
        for _ in range(2):  # a second derivative's forward operator is itself inside a backward one
            for column in (self.stack, self.module):
                theirs = column[origin[charged]]
                column[charged] = np.where(theirs, theirs, column[charged])
