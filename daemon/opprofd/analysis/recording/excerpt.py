"""The part of one recording that a command asked for."""

from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Literal

from opprofd.analysis.recording.opening import reading
from opprofd.analysis.recording.reader import EARLIEST, LATEST, Recording, StreamKey
from opprofd.analysis.recording.schema import Block
from opprofd.analysis.recording.selection import Run, consecutive_runs, fewest_blocks, history_blocks, refine
from opprofd.analysis.window import end_unix_ns, rank_of
from opprofd.analysis.window.history import ENDED_WORKERS
from opprofd.protos.v1.common_pb2 import ROLE_TRAINER
from opprofd.protos.v1.inspect_pb2 import JobDump
from opprofd.protos.v1.window_pb2 import Window

if TYPE_CHECKING:
    from opprofd.analysis.traces import EventList

_COARSE_LEVEL = 3
"""A history with blocks this large, which take 17 minutes, is too coarse to say when something happened."""
_DUMPS = 16

Seen = dict[StreamKey, list["array[int]"]]
"""The sequence numbers that the files before this one supplied."""


class Excerpt:
    """Fixed when it is made, so that all its methods agree while the file grows."""

    def __init__(
        self, recording: Recording, since_unix_ns: int, until_unix_ns: int, ranks: Collection[int], seen: Seen
    ) -> None:
        self.recording = recording
        self._range = since_unix_ns, until_unix_ns
        self._runs = self._unseen_runs(seen)
        self._newest = {
            stream: _identity(recording.peek(Block(stream, 0, runs[-1][1] - 1)))
            for stream, runs in self._runs.items()
        }
        self.ranks = {rank for window in self._newest.values() if (rank := rank_of(window)) is not None}
        """Those that the time range holds, whether or not they were asked for."""
        if ranks:
            self._runs = {s: runs for s, runs in self._runs.items() if rank_of(self._newest[s]) in ranks}

    def __bool__(self) -> bool:
        return bool(self._runs)

    def totals(self) -> Iterator[Window]:
        for stream, runs in self._runs.items():
            blocks = history_blocks(stream, runs)
            # Adding single windows in turn gives the live summary's gauges to the last bit.
            yield self.recording.total(fewest_blocks(stream, runs) if blocks[0].level else blocks)

    def history(self) -> Iterator[Window]:
        """Roll-ups leave out saved stacks, so those are put back."""
        dumped = self._marked("dumps")[-_DUMPS:]
        forgotten = self._forgotten_workers()
        for stream, runs in self._runs.items():
            if stream in forgotten:
                continue
            blocks = history_blocks(stream, runs)
            is_coarse = self._range != (EARLIEST, LATEST) or max(b.level for b in blocks) >= _COARSE_LEVEL
            if is_coarse and self._newest[stream].process.role == ROLE_TRAINER:
                blocks = refine(blocks, self.recording.peek)
            for block in blocks:
                window = self.recording.window(block)
                for single in dumped if block.level else ():
                    if single.stream == stream and 0 <= single.position - block.position < block.size:
                        window.dump_series.extend(self.recording.window(single).dump_series)
                yield window

    def dumps(self) -> Iterator[JobDump]:
        for block in self._marked("dumps")[-_DUMPS:]:
            yield from self.recording.window(block).dump_series

    def windows(self) -> Iterator[Window]:
        for entry in self.recording.entries(*self._range):
            if self._holds(entry.block):
                yield self.recording.window(entry.block)

    def captures(self) -> Iterator[tuple[Window, "EventList"]]:
        """Those whose events were stored."""
        from opprofd.analysis.traces import EventList  # which needs numpy

        for block in self._marked("captures"):
            window = self.recording.window(block)
            for capture in window.traced.capture_series:
                if (data := self.recording.events(capture.id)) is not None:
                    with reading(self.recording.path):
                        events = EventList.decode(data)
                    yield window, events

    def _unseen_runs(self, seen: Seen) -> dict[int, list[Run]]:
        positions: dict[int, array[int]] = defaultdict(lambda: array("q"))
        sequences: dict[int, array[int]] = defaultdict(lambda: array("q"))
        for _, stream, position, sequence in self.recording.entries(*self._range):
            positions[stream].append(position)
            sequences[stream].append(sequence)
        runs = {}
        for stream, key in self.recording.streams().items():
            earlier = seen.setdefault(key, [])
            taken = set().union(*earlier)
            earlier.append(sequences[stream])
            pairs = zip(positions[stream], sequences[stream], strict=True)
            if found := consecutive_runs(position for position, sequence in pairs if sequence not in taken):
                runs[stream] = found
        return runs

    def _holds(self, block: Block) -> bool:
        runs = self._runs.get(block.stream, [])
        index = bisect_right(runs, (block.position, LATEST))
        return index > 0 and block.position < runs[index - 1][1]

    def _marked(self, column: Literal["captures", "dumps"]) -> list[Block]:
        held = filter(self._holds, self.recording.marked(column))
        return sorted(held, key=lambda block: end_unix_ns(self.recording.peek(block)))

    def _forgotten_workers(self) -> set[int]:
        ended = [
            (end_unix_ns(window), stream)
            for stream, window in self._newest.items()
            if window.last and window.process.role != ROLE_TRAINER
        ]
        return {stream for _, stream in sorted(ended)[:-ENDED_WORKERS]}


def _identity(window: Window) -> Window:
    return Window(process=window.process, last=window.last, start_unix_ns=end_unix_ns(window))
