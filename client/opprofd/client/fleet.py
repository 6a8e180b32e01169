"""Many daemons as one: a merged stream on this machine's clock, and commands sent to all at once."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from opprofd.analysis.report.processes import NodeRow
from opprofd.analysis.window.sequences import SeenWindows, shift_clock
from opprofd.client.addresses import expand_addresses
from opprofd.client.blocking import Client
from opprofd.client.channel import Credentials
from opprofd.client.jobs import JobList, merge_jobs
from opprofd.common.errors import OpprofdError, UnreachableError
from opprofd.common.units import MS, SECOND
from opprofd.protos.v1.inspect_pb2 import JobDump
from opprofd.protos.v1.service_pb2 import Part, StreamWindowsResponse

_Result = TypeVar("_Result")

_CLOCK_PROBES = 3
_PROBE_TIMEOUT_S = 10
_RETRY_S = 1
# A window can be published this long after one that ended later, so a resumed stream reaches back.
_RESUME_MARGIN_NS = 60 * SECOND
_TRACE_LEAD_NS = SECOND
_PARALLEL_CALLS = 256


@dataclass
class RemoteNode:
    client: Client
    host: str = ""
    up: bool = False
    error: OpprofdError | None = None
    """Why it is down."""
    clock_offset_ns: int = 0
    """Its clock minus ours."""
    _seen: SeenWindows = field(default_factory=SeenWindows)

    def synchronize(self) -> None:
        """Takes the offset from the quickest of a few round trips."""
        probes = []
        for _ in range(_CLOCK_PROBES):
            sent = time.time_ns()
            info = self.client.info(_PROBE_TIMEOUT_S)
            round_trip = time.time_ns() - sent
            probes.append((round_trip, info.unix_ns - sent - round_trip // 2))
        round_trip, offset = min(probes)
        self.host = info.host
        if abs(offset - self.clock_offset_ns) > round_trip:  # a smaller change is only noise
            self.clock_offset_ns = offset

    def events(self, capture_id: str) -> bytes:
        """A traced window's raw events, on our clock."""
        data = self.client.events(capture_id)
        if not self.clock_offset_ns:
            return data
        from opprofd.analysis.traces import EventList  # which needs numpy

        events = EventList.decode(data)
        events.rows = events.rows.copy()
        events.rows["start_unix_ns"] -= self.clock_offset_ns
        return events.encode()

    def row(self) -> NodeRow:
        error = self.error
        cause = None if self.up else error.cause if error else "no answer yet"
        return NodeRow(self.client.address, self.host or None, self.up, cause, self.clock_offset_ns / MS)


class Update(NamedTuple):
    node: RemoteNode
    message: StreamWindowsResponse


class Fleet:
    """`daemons` are clients, addresses or node lists. A node that is down is retried, and the rest go on."""

    def __init__(self, daemons: Iterable[Client | str], credentials: Credentials | None = None) -> None:
        daemons = list(daemons)
        addresses = expand_addresses(daemon for daemon in daemons if isinstance(daemon, str))
        clients = [daemon for daemon in daemons if isinstance(daemon, Client)]
        self.nodes = [
            RemoteNode(client) for client in clients + [Client(address, credentials) for address in addresses]
        ]
        self._updates: queue.Queue[Update] = queue.Queue(max(64, 2 * len(self.nodes)))
        self._closed = threading.Event()

    def require_one_node(self) -> None:
        """Returns as soon as any daemon answers. If none does, it raises the first one's error."""
        pool = ThreadPoolExecutor(_PARALLEL_CALLS)
        probes = [pool.submit(node.client.info, _PROBE_TIMEOUT_S) for node in self.nodes]
        try:
            if all(probe.exception() for probe in as_completed(probes)):
                probes[0].result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def follow(
        self, attachment_id: str = "", parts: Sequence[Part.ValueType] = (), from_start: bool = False
    ) -> None:
        """Starts streaming from every node, for `next_update`. Each window comes once, also after a reconnection."""
        started_ns = None if from_start else time.time_ns()
        for node in self.nodes:
            threading.Thread(
                target=self._follow, args=(node, attachment_id, parts, started_ns), daemon=True
            ).start()

    def next_update(self, timeout_s: float) -> Update | None:
        try:
            return self._updates.get(timeout=max(timeout_s, 0))
        except queue.Empty:
            return None

    def stream(
        self, duration_s: float, parts: Sequence[Part.ValueType] = ()
    ) -> Iterator[StreamWindowsResponse]:
        """Follows all attachments of all nodes for this long."""
        self.follow(parts=parts)
        deadline = time.monotonic() + duration_s
        while (left := deadline - time.monotonic()) > 0:
            if update := self.next_update(left):
                yield update.message

    def each(self, call: Callable[[RemoteNode], _Result]) -> dict[str, _Result | OpprofdError]:
        """Calls all nodes at once. By address: what each gave, or why it failed."""

        def attempt(node: RemoteNode) -> _Result | OpprofdError:
            try:
                return call(node)
            except OpprofdError as error:
                return error

        with ThreadPoolExecutor(_PARALLEL_CALLS) as pool:
            results = list(pool.map(attempt, self.nodes))
        return {node.client.address: result for node, result in zip(self.nodes, results, strict=True)}

    def jobs(self) -> JobList:
        """The jobs that the daemons profile or remember, and the nodes that did not answer."""
        return merge_jobs(self.each(lambda node: node.client.jobs()))

    def trace(self, steps: int | None = None) -> dict[str, list[str] | OpprofdError]:
        """Starts one traced window everywhere at the same moment."""
        clocks = self.each(RemoteNode.synchronize)
        at_ns = time.time_ns() + _TRACE_LEAD_NS

        def request(node: RemoteNode) -> list[str]:
            if error := clocks[node.client.address]:
                raise error
            return node.client.trace(steps=steps, at_unix_ns=at_ns + node.clock_offset_ns)

        return self.each(request)

    def detach_all(self) -> dict[str, list[str] | OpprofdError]:
        return self.each(lambda node: node.client.detach_all())

    def dump(self) -> dict[str, JobDump | OpprofdError]:
        return self.each(lambda node: node.client.dump())

    def close(self) -> None:
        self._closed.set()
        for node in self.nodes:
            node.client.close()

    def __enter__(self) -> "Fleet":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _follow(
        self, node: RemoteNode, attachment_id: str, parts: Sequence[Part.ValueType], started_ns: int | None
    ) -> None:
        latest_ns = 0
        while not self._closed.is_set():
            try:
                node.synchronize()
                first_ns = 0 if started_ns is None else started_ns + node.clock_offset_ns
                node.up, node.error = True, None
                for message in node.client.stream(
                    attachment_id, parts, max(first_ns, latest_ns - _RESUME_MARGIN_NS)
                ):
                    latest_ns = max(latest_ns, message.end_unix_ns)
                    self._deliver(node, node._seen.unseen(message))
                    if attachment_id and message.end_reason:
                        return
                node.error = UnreachableError(f"the daemon at {node.client.address} has stopped")
            except OpprofdError as error:
                node.error = error
            except ValueError:  # how gRPC says that close() took the channel away
                if not self._closed.is_set():
                    raise
            node.up = False
            self._closed.wait(_RETRY_S)

    def _deliver(self, node: RemoteNode, message: StreamWindowsResponse) -> None:
        if node.clock_offset_ns:
            shift_clock(message, -node.clock_offset_ns)
        while not self._closed.is_set():
            with contextlib.suppress(queue.Full):
                return self._updates.put(Update(node, message), timeout=1)
