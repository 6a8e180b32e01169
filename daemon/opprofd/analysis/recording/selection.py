"""Choosing the windows and roll-ups that stand for a set of positions in one stream."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from opprofd.analysis.recording.schema import FAN_OUT, Block
from opprofd.analysis.steps.summary import step_summary
from opprofd.analysis.window.history import PER_LEVEL, RECENT
from opprofd.protos.v1.window_pb2 import Window

_CHANGES = 3
"""How many changes are followed down to single windows."""
_SMALLEST_CHANGE = 0.1
_FEWEST_SAMPLES = 1000
"""With fewer, operator shares differ by that much from noise alone."""
_EVEN_BLOCKS = 96
"""No block is left larger than this part of the whole."""

Run = tuple[int, int]
"""The positions from the first up to but not including the second."""


def consecutive_runs(positions: Iterable[int]) -> list[Run]:
    known = set(positions)
    starts = sorted(position for position in known if position - 1 not in known)
    stops = sorted(position + 1 for position in known if position + 1 not in known)
    return list(zip(starts, stops, strict=True))


def fewest_blocks(stream: int, runs: list[Run]) -> list[Block]:
    return list(_cover(stream, runs, lambda block: True))


def history_blocks(stream: int, runs: list[Run], later: int = 0) -> list[Block]:
    """What `History` holds of `runs`, `later` windows after them: recent ones whole, older ones ever more merged."""
    merged_below = [runs[-1][1] + later]
    count = (merged_below[0] - RECENT) // FAN_OUT
    while count > 0:
        merged_below.append(count * FAN_OUT ** len(merged_below))
        count = (count - PER_LEVEL) // FAN_OUT

    def is_merged(block: Block) -> bool:
        return block.level < len(merged_below) and block.position < merged_below[block.level]

    return list(_cover(stream, runs, is_merged))


def _cover(stream: int, runs: list[Run], allowed: Callable[[Block], bool]) -> Iterator[Block]:
    for position, stop in runs:
        while position < stop:
            block = Block(stream, 0, position)
            while True:
                larger = block._replace(level=block.level + 1)
                if position % larger.size or position + larger.size > stop or not allowed(larger):
                    break
                block = larger
            yield block
            position += block.size


class _Behaviour(NamedTuple):
    step_ms: float | None
    shares: dict[str, float]


def refine(blocks: list[Block], peek: Callable[[Block], Window], whole: int) -> list[Block]:
    """Gives one stream's history more detail, over the same windows: evenly, and where its behaviour changed.

    `whole` counts its windows, with those in other files.
    """
    largest = max(whole // _EVEN_BLOCKS, 1) * FAN_OUT // 2
    while too_large := {block for block in blocks if block.size > largest}:
        blocks = _split(blocks, too_large)
    behaviour = cache(lambda block: _behaviour(peek(block)))

    def change(pair: tuple[Block, Block]) -> float:
        return _distance(*map(behaviour, pair))

    coarse = [pair for pair in pairwise(blocks) if pair[0].level or pair[1].level]
    for pair in sorted(coarse, key=change, reverse=True)[:_CHANGES]:
        while (merged := {block for block in pair if block.level}) and change(pair) >= _SMALLEST_CHANGE:
            blocks = _split(blocks, merged)
            pair = max(pairwise(_split(list(pair), merged)), key=change)
    return blocks


def _split(blocks: list[Block], chosen: set[Block]) -> list[Block]:
    return [part for block in blocks for part in (block.children() if block in chosen else [block])]


def _behaviour(window: Window) -> _Behaviour:
    steps = step_summary([window])
    operators = window.native.operators
    total_ns = sum(row.self_ns for row in operators)
    is_telling = total_ns > 0 and sum(row.samples for row in operators) >= _FEWEST_SAMPLES
    shares = {row.name: row.self_ns / total_ns for row in operators} if is_telling else {}
    return _Behaviour(steps.mean_ms if steps else None, shares)


def _distance(before: _Behaviour, after: _Behaviour) -> float:
    """From 0 to 1: by step time if that is known, else by the operators' shares."""
    if before.step_ms and after.step_ms:
        return abs(after.step_ms - before.step_ms) / max(after.step_ms, before.step_ms)
    if before.shares and after.shares:
        return 1 - sum(min(share, after.shares.get(name, 0)) for name, share in before.shares.items())
    return 0.0
