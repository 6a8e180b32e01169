"""Sampling by ptrace, where perf is barred: the daemon's side of the helper in `standalone`."""

import contextlib
import itertools
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import ClassVar

from opprofd.analysis.units import MS, SECOND
from opprofd.analysis.windows import add_duration
from opprofd.daemon.sources.native.barriers import ptrace_refusal
from opprofd.daemon.sources.native.pump import PUMP, Served
from opprofd.daemon.sources.native.sampler import Problem, Sink
from opprofd.daemon.sources.native.standalone.protocol import NOTE_HEADER, ORDER, STACK_BYTES, Note
from opprofd.daemon.sources.native.unwind import Snapshot, unwind
from opprofd.daemon.targets.target import Target

_COMMAND = ("-E", "-S", "-m", "standalone.helper")
_SOCKET_BYTES = 4 << 20
_RESTART_AFTER_NS = 500 * MS
_MOST_NOTES_AT_ONCE = 256
_REFUSED_SHARE = 0.25  # a few refusals are expected while the tracing agent is loaded

HELPER_ENDED = Problem("the helper process that takes snapshots was killed or stalled, and is started again")


class PtraceSampler:
    method: ClassVar[str] = "ptrace"
    _keys = itertools.count(1)

    def __init__(self, target: Target, sink: Sink, period_ns: int) -> None:
        self.key = next(self._keys)
        self.target = target
        self.sink = sink
        self.period_ns = period_ns
        self._link = _Link.shared()
        self._link.samplers[self.key] = self
        self._link.order(self)

    def set_period(self, period_ns: int) -> None:
        self.period_ns = period_ns
        self._link.order(self)

    def flush(self) -> None:
        if self._link.error is not None:
            raise self._link.error
        self._link.receive()
        quality = self.sink.quality
        if quality.refused > _REFUSED_SHARE * (quality.refused + self.sink.tally.samples):
            quality.problem = ptrace_refusal(self.target.proc)

    def close(self) -> None:
        self.set_period(0)
        self._link.leave(self)

    def take(self, note: Note, stack: bytes) -> None:
        quality = self.sink.quality
        quality.cost_ns += note.cost_ns
        quality.refused += note.errno != 0
        if note.pause_ns:
            add_duration(quality.pauses, note.pause_ns)
        if note.weight_ns:
            snapshot = Snapshot(note.ip, note.sp, note.bp, stack, cut=len(stack) == STACK_BYTES)
            self.sink.tally.add(unwind(self.sink.space, snapshot), note.in_kernel, note.weight_ns)


class _Link(Served):
    """The one helper, kept running for as long as any process is sampled through it."""

    _current: ClassVar["_Link | None"] = None

    @classmethod
    def shared(cls) -> "_Link":
        if cls._current is None or cls._current.error is not None or not cls._current.samplers:
            cls._current = cls()
        return cls._current

    def __init__(self) -> None:
        super().__init__()
        self.samplers: dict[int, PtraceSampler] = {}
        self._helper: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._start()
        PUMP.add(self)
        self._watch()

    def order(self, sampler: PtraceSampler) -> None:
        if self._helper is not None:
            period_ns = sampler.period_ns if sampler.target.alive() else 0
            try:
                self._helper[1].send(ORDER.pack(sampler.key, sampler.target.pid, period_ns))
            except OSError:  # a new helper is told everything
                self._give_up_helper()

    def leave(self, sampler: PtraceSampler) -> None:
        del self.samplers[sampler.key]
        if not self.samplers:
            PUMP.remove(self)
            self._stop()

    def serve(self) -> None:
        if self._helper is None and time.monotonic_ns() >= self.due_ns:
            self._start()
            self._watch()
            for sampler in self.samplers.values():
                self.order(sampler)
        if self._helper is not None:
            self.due_ns = time.monotonic_ns() + 60 * SECOND
            self.receive()

    def receive(self) -> None:
        for _ in range(_MOST_NOTES_AT_ONCE):
            if self._helper is None:
                return
            try:
                packet = self._helper[1].recv(NOTE_HEADER.size + STACK_BYTES)
            except BlockingIOError:
                return
            except ConnectionError:
                packet = b""
            if not packet:
                self._give_up_helper()
                return
            note = Note(*NOTE_HEADER.unpack_from(packet))
            if sampler := self.samplers.get(note.key):
                sampler.take(note._replace(cost_ns=note.cost_ns + self.cost_ns), packet[NOTE_HEADER.size :])
                self.cost_ns = 0

    def _start(self) -> None:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(ours)
            theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
            ours.setblocking(False)
            process = subprocess.Popen(
                [sys.executable, *_COMMAND],
                cwd=Path(__file__).parent,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # out of reach of the terminal's Ctrl-Z
            )
            on_failure.pop_all()
        self._helper = process, ours

    def _watch(self) -> None:
        if self._helper is not None:
            PUMP.watch(self._helper[1].fileno(), self)

    def _stop(self) -> None:
        if self._helper is not None:
            (process, connection), self._helper = self._helper, None
            PUMP.unwatch(connection.fileno())
            connection.close()
            # It leaves by itself between two snapshots; a kill could cut one short and cost the job an EINTR.
            threading.Thread(target=process.wait, name="native-reaper", daemon=True).start()

    def _give_up_helper(self) -> None:
        self._stop()
        self.due_ns = time.monotonic_ns() + _RESTART_AFTER_NS
        PUMP.wake()
        for sampler in self.samplers.values():
            sampler.sink.quality.problem = HELPER_ENDED
