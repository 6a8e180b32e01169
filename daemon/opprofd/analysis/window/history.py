"""A sequence of windows in bounded memory: the recent ones whole, the older ones ever more merged."""

from collections.abc import Iterable

from opprofd.analysis.window import ProcessKey, in_end_order, process_key
from opprofd.analysis.window.merge import merge_all
from opprofd.analysis.window.trim import trimmed
from opprofd.protos.v1.common_pb2 import ROLE_TRAINER
from opprofd.protos.v1.window_pb2 import Window

GROUP = 8
RECENT, PER_LEVEL, ENDED_WORKERS = 150, 32, 128
MOST_ROWS = 1000
"""In each table of a merged window."""


class History:
    """What findings and charts read.

    Each process keeps its last `recent` windows as they came. Older ones are merged eight at a time, and
    those again, so that a week takes a few hundred windows. Beyond `ended_workers` and
    `ended_trainers`, the processes that ended first are forgotten.
    """

    def __init__(
        self,
        recent: int = RECENT,
        per_level: int = PER_LEVEL,
        ended_workers: int = ENDED_WORKERS,
        ended_trainers: int = 4096,
    ) -> None:
        self._recent = recent
        self._per_level = per_level
        self._most_ended = {False: ended_workers, True: ended_trainers}
        # Serialized, since a parsed window takes several times the memory.
        self._levels: dict[ProcessKey, list[list[bytes]]] = {}
        self._ended: dict[bool, list[ProcessKey]] = {False: [], True: []}

    def add(self, window: Window) -> None:
        key = process_key(window)
        levels = self._levels.setdefault(key, [[]])
        levels[0].append(window.SerializeToString())
        for depth, level in enumerate(levels):
            if len(level) < (self._per_level if depth else self._recent) + GROUP:
                break
            if depth + 1 == len(levels):
                levels.append([])
            levels[depth + 1].append(_merged(level[:GROUP]))
            del level[:GROUP]
        if window.last:
            is_trainer = window.process.role == ROLE_TRAINER
            ended = self._ended[is_trainer]
            ended.append(key)
            if len(ended) > self._most_ended[is_trainer]:
                self._levels.pop(ended.pop(0), None)

    def latest(self, count: int) -> list[Window]:
        """The last few windows of each process, in the order in which they ended."""
        return _in_order(data for levels in self._levels.values() for data in levels[0][-count:])

    def stored(self) -> dict[ProcessKey, list[bytes]]:
        """Each process's windows, serialized, oldest first."""
        return {key: [data for level in own[::-1] for data in level] for key, own in self._levels.items()}

    def windows(self, processes: Iterable[ProcessKey] | None = None) -> list[Window]:
        """Of those processes or of all, in the order in which they ended."""
        chosen = (self._levels.get(key, []) for key in (self._levels if processes is None else processes))
        return _in_order(data for levels in chosen for level in levels for data in level)


def _merged(stored: list[bytes]) -> bytes:
    window = merge_all(map(Window.FromString, stored))
    if len(window.spans) > MOST_ROWS:  # a duty cycle leaves one for each turn
        window.spans[0].end_unix_ns = window.spans[-1].end_unix_ns
        del window.spans[1:]
    return trimmed(window, MOST_ROWS).SerializeToString()


def _in_order(stored: Iterable[bytes]) -> list[Window]:
    return in_end_order(map(Window.FromString, stored))
