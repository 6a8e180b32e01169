"""Summing slices into rows, and naming the part of a library or of the model that a row is in."""

import re
from collections import Counter, defaultdict
from functools import lru_cache

from opprofd.analysis.breakdown.model import Row, Slice
from opprofd.analysis.classify.matching import is_marked, meaning_of
from opprofd.analysis.classify.rules import Activity, Mark
from opprofd.analysis.classify.user_code import package_of, user_frame
from opprofd.analysis.window.stacks import Frame, Stack, decode_stacks
from opprofd.common.grouping import sum_by_key
from opprofd.protos.v1.window_pb2 import Window

HEAVY_LINE = 0.2
"""The share of the time at lines from which one line is split by library function."""
MOST_FUNCTIONS = 20
# A row is an estimate if more than this share of it is, and is in a module if no more is in others.
_NEGLIGIBLE = 0.05
_INDEX = re.compile(r"(?<![^.])\d+(?![^. ])")


def rows_of(slices: dict[Slice, int], window: Window) -> list[Row]:
    functions, modules = _telling_functions(slices), _modules(window)
    wall_ns: Counter[tuple[Slice, str | None]] = Counter()
    estimated_ns = wall_ns.copy()
    for one, ns in slices.items():
        within = _function_in(one.stack, one.frame)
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


def _telling_functions(slices: dict[Slice, int]) -> set[tuple[Frame | None, str | None]]:
    """Only the largest under heavy lines, so that the rows do not multiply."""
    by_line = sum_by_key((one.frame, ns) for one, ns in slices.items() if one.stack)
    least_ns = HEAVY_LINE * sum(by_line.values())
    functions: Counter[tuple[Frame | None, str | None]] = Counter()
    for one, ns in slices.items():
        if by_line[one.frame] >= least_ns and (within := _function_in(one.stack, one.frame)):
            functions[one.frame, within] += ns
    return set(sorted(functions, key=lambda key: (-functions[key], repr(key)))[:MOST_FUNCTIONS])


@lru_cache(maxsize=2048)
def _function_in(stack: Stack, line: Frame | None) -> str | None:
    """Of the installed functions that the line called: the innermost outside the framework, or in its step."""
    called = []
    for frame in reversed(stack):
        if frame == line:
            break
        if package_of(frame.file) and "<" not in frame.function and not is_marked(Mark.PLUMBING, frame):
            called.append(frame)
    for frame in called:
        in_framework = meaning_of(frame.file).activity in (Activity.FRAMEWORK, Activity.COLLECTIVE)
        if not in_framework or frame.function.rpartition(".")[2] in ("forward", "step"):
            return _name(frame)
    return None


def _name(frame: Frame) -> str:
    """Before Python 3.11 a method has no class, so its file stands in."""
    file = frame.file.removesuffix("/__init__.py").removesuffix(".py").rpartition("/")[2]
    return frame.function if "." in frame.function else f"{file}.{frame.function}"


def _modules(window: Window) -> dict[tuple[Frame | None, str | None, str | None], str]:
    """Where tracing saw an operator at a line in one module, or in like ones such as `blocks.*.mlp`."""
    if not any(call.module for call in window.traced.calls):
        return {}
    stacks = decode_stacks(window.stack_table)
    seen: dict[tuple[Frame | None, str | None, str | None], Counter[str]] = defaultdict(Counter)
    lines = {index: user_frame(stacks[index]) for index in {call.stack for call in window.traced.calls}}
    for call in window.traced.calls:
        line = lines[call.stack]
        for within in {None, _function_in(stacks[call.stack], line)} if line else ():
            seen[line, call.operator, within][call.module] += max(1, call.self_ns)
    return {key: name for key, modules in seen.items() if (name := _one_module(modules))}


def _one_module(modules: Counter[str]) -> str | None:
    for names in (modules, sum_by_key((_INDEX.sub("*", name), ns) for name, ns in modules.items())):
        name = max(names, key=names.__getitem__)
        if names[name] >= (1 - _NEGLIGIBLE) * modules.total():
            return name
    return None
