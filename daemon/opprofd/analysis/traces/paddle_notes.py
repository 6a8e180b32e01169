"""Giving Paddle's operators their shapes, dtypes and forward calls, from what the agent noted."""

import json
import re
from collections import defaultdict

import numpy as np

from opprofd.analysis.stacks import Frame, Stack
from opprofd.analysis.text import storable
from opprofd.analysis.traces.capture_lines import moments, operators_on
from opprofd.analysis.traces.capture_notes import Notes, ProgramOperator, Shapes
from opprofd.analysis.traces.events import EventList, Ints, Kind
from opprofd.analysis.traces.inputs import dtypes_json, shapes_json
from opprofd.analysis.traces.nesting import NOWHERE, Nesting

_FRAME = re.compile(r'  File "(.*)", line ([0-9]{1,9}), in (.*)', re.DOTALL)
_OLD_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}


def add_paddle_notes(events: EventList, notes: Notes) -> None:
    operators = events.of_kind(Kind.OPERATOR)
    outermost = operators & (Nesting(events).innermost(operators) == NOWHERE)
    own = operators_on(events, notes.tid)
    _add_calls(events, notes, own[outermost[own] & ~events.rows["backward"][own]])
    _add_gradients(events, notes, np.flatnonzero(outermost & events.rows["backward"]))
    _add_runs(events, notes, np.flatnonzero(outermost))


def _inputs(events: EventList, shapes: Shapes, dtypes: list[str]) -> tuple[int, int]:
    names = [_OLD_DTYPES.get(dtype.lower(), dtype.lower()) for dtype in dtypes]
    texts = shapes_json(json.dumps(shapes).encode()), dtypes_json(json.dumps(names).encode())
    return events.strings.index(texts[0]), events.strings.index(texts[1])


def _in_order(events: EventList, rows: Ints) -> Ints:
    return rows[np.argsort(events.rows["start_unix_ns"][rows], kind="stable")]


def _add_calls(events: EventList, notes: Notes, rows: Ints) -> None:
    """A call may first cast its inputs or make a scalar's tensor. Its own operator comes last."""
    rows = _in_order(events, rows)
    times = moments(events, rows)
    known: dict[str, tuple[int, int]] = {}
    for number, (start_ns, end_ns, shapes, dtypes) in enumerate(notes.calls):
        last = int(np.searchsorted(times, end_ns)) - 1
        if last >= 0 and times[last] >= start_ns and events.rows["link"][rows[last]] < 0:
            key = f"{shapes}{dtypes}"
            if key not in known:
                known[key] = _inputs(events, shapes, dtypes)
            row = events.rows[rows[last]]
            row["shapes"], row["dtypes"] = known[key]
            row["link"] = number


def _add_gradients(events: EventList, notes: Notes, rows: Ints) -> None:
    """A gradient has the inputs of its forward call, and its place through the link."""
    rows = _in_order(events, rows)
    starts = events.rows["start_unix_ns"][rows]
    linked = np.flatnonzero(events.of_kind(Kind.OPERATOR) & (events.rows["link"] >= 0))
    forward = dict(zip(events.rows["link"][linked].tolist(), linked.tolist(), strict=True))
    charged = set()
    for time_ns, call in notes.gradients:
        node = int(np.searchsorted(starts, time_ns, side="right")) - 1
        # A call that only handed its input back has put a second hook on that input's node.
        if node >= 0 and node not in charged and call in forward:
            charged.add(node)
            row, origin = events.rows[rows[node]], events.rows[forward[call]]
            row["link"], row["shapes"], row["dtypes"] = call, origin["shapes"], origin["dtypes"]
    # Only the links of gradients are of use, and any other would pass for a forward operator's.
    used = {call for _, call in notes.gradients}
    events.rows["link"][[row for call, row in forward.items() if call not in used]] = -1


def _add_runs(events: EventList, notes: Notes, rows: Ints) -> None:
    """In static mode the operators of one name are matched in order, if the run has as many as its program."""
    rows = _in_order(events, rows)
    starts = events.rows["start_unix_ns"][rows]
    programs = [_sites_by_name(events, program) for program in notes.programs]
    for program, start_ns, end_ns in notes.runs:
        ran = defaultdict(list)
        for row in rows[np.searchsorted(starts, start_ns) : np.searchsorted(starts, end_ns)].tolist():
            ran[_plain(events.strings[events.rows["name"][row]])].append(row)
        for name, same in ran.items():
            sites = programs[program].get(name, []) if program < len(programs) else []
            if len(set(sites)) == 1:
                sites = sites[:1] * len(same)
            if len(sites) == len(same):
                for column, values in zip(
                    ("shapes", "dtypes", "stack"), zip(*sites, strict=True), strict=True
                ):
                    events.rows[column][same] = values


def _plain(name: str) -> str:
    """Without its dialect, and without the mark of the in-place form that the executor may choose."""
    return name.rpartition(".")[2].rstrip("_")


def _sites_by_name(
    events: EventList, program: list[ProgramOperator]
) -> dict[str, list[tuple[int, int, int]]]:
    sites = defaultdict(list)
    unpaired: dict[str, list[ProgramOperator]] = defaultdict(list)
    for operator in program:
        name, origin = _plain(operator.name), operator
        candidates = unpaired[name.removesuffix("_grad")]
        if not name.endswith("_grad"):
            candidates.append(operator)
        elif candidates:  # its forward operator shares most values with it, or else came last
            values = set(operator.values)
            shared = [len(values.intersection(candidate.values)) for candidate in candidates]
            origin = candidates.pop(max(range(len(shared)), key=lambda index: (shared[index], index)))
        stack = events.stacks.index(_stack(origin.callstack))
        sites[name].append((*_inputs(events, origin.shapes, origin.dtypes), stack))
    return sites


def _stack(callstack: list[str]) -> Stack:
    matches = filter(None, map(_FRAME.fullmatch, callstack))
    return tuple(Frame(storable(match[3]), storable(match[1]), int(match[2])) for match in matches)
