"""Summing slices into rows, and naming the part of a library or of the model that a row is in."""

import re
from collections import Counter, defaultdict

from opprofd.analysis.breakdown.model import Row, Slice
from opprofd.analysis.breakdown.places import place_of
from opprofd.analysis.window.stacks import Frame, decode_stacks
from opprofd.common.grouping import sum_by_key
from opprofd.protos.v1.window_pb2 import Window

HEAVY_LINE = 0.2
"""The share of the time at lines from which one line is split by library function."""
MOST_FUNCTIONS = 20
# A row is an estimate if more than this share of it is, and is in a module if no more is in others.
_NEGLIGIBLE = 0.05
_INDEX = re.compile(r"(?<![^.])\d+(?![^. ])")


def rows_of(slices: dict[Slice, int], window: Window) -> list[Row]:
    named = [(one, place_of(one.stack).within, ns) for one, ns in slices.items()]
    functions, modules = _telling_functions(named), _modules(window)
    wall_ns: Counter[tuple[Slice, str | None]] = Counter()
    estimated_ns = wall_ns.copy()
    for one, within, ns in named:
        key = one._replace(stack=(), estimated=False), within if (one.frame, within) in functions else None
        wall_ns[key] += ns
        estimated_ns[key] += ns * one.estimated
    total_ns = wall_ns.total()
    rows = [
        Row(
            one.activity,
            one.state,
            one.phase,
            one.frame,
            one.operator,
            one.package,
            one.waits_for,
            within,
            modules.get((one.frame, one.operator, within)),
            estimated_ns[one, within] > _NEGLIGIBLE * ns,
            ns,
            ns / total_ns,
        )
        for (one, within), ns in wall_ns.items()
    ]
    return sorted(rows, key=lambda row: (-row.wall_ns, repr(row)))


def _telling_functions(named: list[tuple[Slice, str | None, int]]) -> set[tuple[Frame | None, str | None]]:
    """Only the largest under heavy lines, so that the rows do not multiply."""
    by_line = sum_by_key((one.frame, ns) for one, _, ns in named if one.stack)
    least_ns = HEAVY_LINE * sum(by_line.values())
    functions: Counter[tuple[Frame | None, str | None]] = Counter()
    for one, within, ns in named:
        if within and by_line[one.frame] >= least_ns:
            functions[one.frame, within] += ns
    return set(sorted(functions, key=lambda key: (-functions[key], repr(key)))[:MOST_FUNCTIONS])


def _modules(window: Window) -> dict[tuple[Frame | None, str | None, str | None], str]:
    """Where tracing saw an operator at a line in one module, or in like ones such as `blocks.*.mlp`."""
    if not any(call.module for call in window.traced.calls):
        return {}
    stacks = decode_stacks(window.stack_table)
    seen: dict[tuple[Frame | None, str | None, str | None], Counter[str]] = defaultdict(Counter)
    places = {index: place_of(stacks[index]) for index in {call.stack for call in window.traced.calls}}
    for call in window.traced.calls:
        line = places[call.stack].line
        for within in {None, places[call.stack].within} if line else ():
            seen[line, call.operator, within][call.module] += max(1, call.self_ns)
    return {key: name for key, modules in seen.items() if (name := _one_module(modules))}


def _one_module(modules: Counter[str]) -> str | None:
    for names in (modules, sum_by_key((_INDEX.sub("*", name), ns) for name, ns in modules.items())):
        name = max(names, key=names.__getitem__)
        if names[name] >= (1 - _NEGLIGIBLE) * modules.total():
            return name
    return None
