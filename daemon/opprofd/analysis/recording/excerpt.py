"""The part of one recording that a command asked for."""

from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from functools import cached_property, partial
from itertools import chain
from typing import TYPE_CHECKING, Literal

from opprofd.analysis.recording.opening import reading
from opprofd.analysis.recording.reader import EARLIEST, LATEST, Recording, StreamKey
from opprofd.analysis.recording.schema import FAN_OUT, Block
from opprofd.analysis.recording.selection import Run, consecutive_runs, fewest_blocks, history_blocks, refine
from opprofd.analysis.window import ProcessKey, end_unix_ns, rank_of
from opprofd.analysis.window.history import ENDED_WORKERS, PER_LEVEL, RECENT
from opprofd.analysis.window.streams import Stream
from opprofd.protos.v1.common_pb2 import ROLE_TRAINER, Process
from opprofd.protos.v1.inspect_pb2 import JobDump
from opprofd.protos.v1.traced_pb2 import Capture
from opprofd.protos.v1.window_pb2 import Window

if TYPE_CHECKING:
    from opprofd.analysis.traces import EventList

_COARSE_WINDOWS = RECENT + FAN_OUT * (PER_LEVEL + FAN_OUT * (PER_LEVEL + FAN_OUT))
"""From here on a history has blocks of 512 windows, which are too coarse to say when something happened."""
_DUMPS = 16
_FEW_WINDOWS = 1000
"""So many are quickly added one by one."""

Seen = dict[StreamKey, list["array[int]"]]
"""The sequence numbers that each file supplies. The excerpts of one set of files share it."""


class Excerpt:
    """Fixed when it is made, so that all its methods agree while the file grows."""

    def __init__(
        self,
        recording: Recording,
        since_unix_ns: int,
        until_unix_ns: int,
        ranks: Collection[int],
        seen: Seen,
        is_wanted: Callable[[StreamKey], bool] = lambda _: True,
    ) -> None:
        self.recording = recording
        self._range = since_unix_ns, until_unix_ns
        self._keys = {stream: key for stream, key in recording.streams().items() if is_wanted(key)}
        self._seen = seen
        self._runs = self._unseen_runs() if self._keys else {}
        self._newest = {
            stream: _identity(recording.peek(Block(stream, 0, runs[-1][1] - 1)))
            for stream, runs in self._runs.items()
        }
        if ranks:
            self._runs = {s: runs for s, runs in self._runs.items() if rank_of(self._newest[s]) in ranks}

    def __len__(self) -> int:
        """Of its streams."""
        return len(self._runs)

    def keep_only(self, is_shown: Callable[[Process], bool]) -> None:
        """Forgets the other processes, each judged as it last was."""
        self._newest = {stream: last for stream, last in self._newest.items() if is_shown(last.process)}
        self._runs = {stream: runs for stream, runs in self._runs.items() if stream in self._newest}

    @property
    def ranks(self) -> set[int]:
        """Those that the time range holds, whether or not they were asked for."""
        return {rank for window in self._newest.values() if (rank := rank_of(window)) is not None}

    def totals(self) -> Iterator[Window]:
        return map(self._total, self._runs)

    def history(self) -> Iterator[Window]:
        return chain.from_iterable(map(self._history, self._runs))

    def by_stream(self) -> Iterator[tuple[Window, Iterator[Window]]]:
        """Each one's total and history."""
        return ((self._total(stream), self._history(stream)) for stream in self._runs)

    def streams(self) -> list[Stream]:
        ends: dict[int, array[int]] = defaultdict(lambda: array("q"))
        positions: dict[int, array[int]] = defaultdict(lambda: array("q"))
        for entry in self.recording.entries(*self._range):
            if self._holds(entry.block):
                ends[entry.stream].append(entry.end_unix_ns)
                positions[entry.stream].append(entry.position)
        keys, traced = self.recording.streams(), set(self.recording.marked("captures"))

        def total(stream: int, first: int, stop: int) -> Window:
            blocks = fewest_blocks(stream, consecutive_runs(positions[stream][first:stop]))
            is_summed = len(blocks) == 1 and blocks[0].level
            return self.recording.window(blocks[0]) if is_summed else self.recording.total(blocks)

        def captures(stream: int, first: int, stop: int) -> list[Capture]:
            blocks = (Block(stream, 0, position) for position in positions[stream][first:stop])
            windows = (self.recording.peek(block) for block in blocks if block in traced)
            return [capture for window in windows for capture in window.traced.capture_series]

        return [
            Stream(ProcessKey(*keys[stream][:3]), own, partial(total, stream), partial(captures, stream))
            for stream, own in ends.items()
        ]

    def dumps(self) -> Iterator[JobDump]:
        for block in self._dumped:
            yield from self.recording.window(block).dump_series

    def windows(self) -> Iterator[Window]:
        for entry in self.recording.entries(*self._range):
            if self._holds(entry.block):
                yield self.recording.window(entry.block)

    def traced_windows(self) -> Iterator[Window]:
        return map(self.recording.window, self._marked("captures"))

    def captures(self) -> Iterator[tuple[Window, "EventList"]]:
        """Those whose events were stored."""
        from opprofd.analysis.traces import EventList  # which needs numpy

        for window in self.traced_windows():
            for capture in window.traced.capture_series:
                if (data := self.recording.events(capture.id)) is not None:
                    with reading(self.recording.path):
                        events = EventList.decode(data)
                    yield window, events

    def _total(self, stream: int) -> Window:
        runs = self._runs[stream]
        blocks = history_blocks(stream, runs)
        # Adding single windows in turn gives the live summary's gauges to the last bit.
        in_turn = not blocks[0].level and len(blocks) * len(self) <= _FEW_WINDOWS
        return self.recording.total(blocks if in_turn else fewest_blocks(stream, runs))

    def _history(self, stream: int) -> Iterator[Window]:
        """As coarse as if the stream lay in one file. Roll-ups leave out saved stacks, so those are put back."""
        if stream in self._forgotten_workers:
            return
        newest, sequences = self._newest[stream], set().union(*self._seen[self._keys[stream]])
        blocks = history_blocks(stream, self._runs[stream], sum(one > newest.sequence for one in sequences))
        is_coarse = self._range != (EARLIEST, LATEST) or len(sequences) >= _COARSE_WINDOWS
        if is_coarse and newest.process.role == ROLE_TRAINER:
            blocks = refine(blocks, self.recording.peek, len(sequences))
        for block in blocks:
            window = self.recording.window(block)
            for single in self._dumped if block.level else ():
                if single.stream == stream and 0 <= single.position - block.position < block.size:
                    window.dump_series.extend(self.recording.window(single).dump_series)
            yield window

    def _unseen_runs(self) -> dict[int, list[Run]]:
        positions: dict[int, array[int]] = defaultdict(lambda: array("q"))
        sequences: dict[int, array[int]] = defaultdict(lambda: array("q"))
        for _, stream, position, sequence in self.recording.entries(*self._range):
            if stream in self._keys:
                positions[stream].append(position)
                sequences[stream].append(sequence)
        runs = {}
        for stream, key in self._keys.items():
            earlier = self._seen.setdefault(key, [])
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

    @cached_property
    def _dumped(self) -> list[Block]:
        return self._marked("dumps")[-_DUMPS:]

    @cached_property
    def _forgotten_workers(self) -> set[int]:
        ended = [
            (end_unix_ns(window), stream)
            for stream, window in self._newest.items()
            if window.last and window.process.role != ROLE_TRAINER
        ]
        return {stream for _, stream in sorted(ended)[:-ENDED_WORKERS]}


def _identity(window: Window) -> Window:
    return Window(
        process=window.process, sequence=window.sequence, last=window.last, start_unix_ns=end_unix_ns(window)
    )
