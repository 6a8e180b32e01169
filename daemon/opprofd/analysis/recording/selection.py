"""Choosing the windows and roll-ups that stand for a set of positions in one stream."""

from collections.abc import Callable, Iterable, Iterator

from opprofd.analysis.recording.schema import FAN_OUT, Block

RECENT, PER_LEVEL = 150, 32
"""As in `History`."""

Run = tuple[int, int]
"""The positions from the first up to but not including the second."""


def runs_of(positions: Iterable[int]) -> list[Run]:
    runs: list[Run] = []
    start = stop = None
    for position in sorted(positions):
        if position != stop:
            if start is not None and stop is not None:
                runs.append((start, stop))
            start = position
        stop = position + 1
    return runs if start is None or stop is None else [*runs, (start, stop)]


def fewest_blocks(stream: int, runs: list[Run]) -> list[Block]:
    return list(_cover(stream, runs, lambda block: True))


def history_blocks(stream: int, runs: list[Run]) -> list[Block]:
    """What `History` holds after the last of `runs`: recent windows whole, older ones ever more merged."""
    merged_below = [runs[-1][1]]
    count = (runs[-1][1] - RECENT) // FAN_OUT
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
