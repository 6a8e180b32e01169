"""A watched line: the times of its runs, and the allowance of hits that keeps its cost under 1%."""

import time
from array import array
from bisect import bisect_left
from itertools import takewhile
from typing import NamedTuple

from opprofd.analysis.window.stacks import Frame
from opprofd.common.units import MS, SECOND
from opprofd.daemon.sources.cpython import Code, Interpreter
from opprofd.daemon.sources.steps.hardware.watchpoint import Watchpoint

MOST_HZ = 800
"""A hit can cost the job 12 µs in a virtual machine."""
HOT_FOR_NS = 30 * SECOND
"""How long a line that ran more often than that is left alone."""
_FIRST_GRANT = 500
_LONGEST_WAIT_NS = SECOND
_ECHO_NS = MS // 10
_MOST_TIMES = 30_000
_STRAYS = 3


class Site(NamedTuple):
    """An instruction that the interpreter reads once for each run of a line."""

    code: Code
    offset: int
    line: int

    @property
    def address(self) -> int:
        """Of its argument. Some builds read the opcode separately, and that of a fused instruction not at all."""
        return self.code.start + self.offset + 1

    @property
    def frame(self) -> Frame:
        return Frame(self.code.function, self.code.file, self.line)

    def is_alive(self, interpreter: Interpreter) -> bool:
        return interpreter.code(self.code.address) is self.code


class Probe:
    """No run is missing from `times`. Once one might be, it ends, and another probe has to take over."""

    def __init__(self, interpreter: Interpreter, tid: int, site: Site) -> None:
        """Raises OSError or NoRingError."""
        self.site = site
        self.times = array("q")
        self.ended = self.hot = self.freed = False
        self._interpreter = interpreter
        self._watchpoint = Watchpoint(tid, site.address)
        self.start_ns = self.end_ns = time.monotonic_ns()
        """The period that `times` covers."""
        self._credit = 0.0
        self._reader = 0
        self._readers: set[int] = set()
        self._strays: int | None = 0
        try:
            self._watchpoint.grant(_FIRST_GRANT)
        except OSError:
            self.close()
            raise

    @property
    def wait_ns(self) -> int:
        """Until the next `poll`, if the grant is not to run out."""
        if self.ended:
            return _LONGEST_WAIT_NS
        return min(max(self._watchpoint.unread * SECOND // MOST_HZ * 3 // 4, 20 * MS), _LONGEST_WAIT_NS)

    def poll(self) -> None:
        if self.ended:
            return
        now_ns, watchpoint = time.monotonic_ns(), self._watchpoint
        hits = watchpoint.take()
        if not self.site.is_alive(self._interpreter):
            # Whatever has the memory now began by writing to it, from machine code that is new to us.
            runs = list(takewhile(lambda hit: hit[0] in self._readers, hits))
            self._add_runs(runs)
            self.freed, self.end_ns = True, runs[-1][1] if runs and watchpoint.spent else now_ns
            self.close()
            return
        self._add_runs(hits)
        if not watchpoint.spent:
            self._credit = min(self._credit + (now_ns - self.end_ns) * MOST_HZ / SECOND, watchpoint.capacity)
            more = min(int(self._credit), watchpoint.capacity - watchpoint.unread)
            watchpoint.grant(more)
            self._credit -= more
        if watchpoint.spent:
            # Otherwise it is we who were late.
            self.hot = bool(hits) and (hits[-1][1] - self.end_ns) * MOST_HZ < len(hits) * SECOND
            now_ns = hits[-1][1] if hits else self.end_ns
            self.close()
        self.end_ns = now_ns

    def forget_before(self, time_ns: int) -> None:
        del self.times[: bisect_left(self.times, time_ns)]
        self.start_ns = max(self.start_ns, time_ns)

    def close(self) -> None:
        if not self.ended:
            self.ended = True
            self._watchpoint.close()

    def _add_runs(self, hits: list[tuple[int, int]]) -> None:
        times, eval_loop = self.times, self._interpreter.eval_loop
        for reader, time_ns in hits:
            if reader in eval_loop:
                self._strays = None
            elif self._strays is None:  # quickening, or a look at `co_code`
                continue
            elif self._strays < _STRAYS:  # beyond that, this build runs its instructions elsewhere
                self._strays += 1
                continue
            # Specialising reads an instruction again, from other machine code.
            if not times or reader == self._reader or time_ns - times[-1] > _ECHO_NS:
                times.append(time_ns)
                self._reader = reader
                self._readers.add(reader)
        if len(times) > _MOST_TIMES:
            self.forget_before(times[-_MOST_TIMES // 2])
