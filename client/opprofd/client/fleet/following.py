"""A stream from every node, which goes on where it left off when a node comes back."""

import contextlib
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from opprofd.analysis.window.sequences import SeenWindows, shift_clock
from opprofd.client.fleet.members import PARALLEL_CALLS, Members
from opprofd.client.fleet.node import PROBE_TIMEOUT_S, RemoteNode
from opprofd.common.errors import (
    DeniedError,
    OpprofdError,
    OutdatedError,
    UnauthenticatedError,
    UnreachableError,
)
from opprofd.common.units import SECOND
from opprofd.protos.v1.service_pb2 import StreamWindowsRequest, StreamWindowsResponse

REFUSALS = (UnauthenticatedError, DeniedError, OutdatedError)
"""Asking again would not change these, and would fill the daemon's log."""

_RETRY_S = 1
_SILENCE_S = 5
_RESCAN_S, _SHORTEST_LOOKUP_GAP_S = 5, 0.1
# A window can be published this long after one that ended later, so a resumed stream reaches back.
_RESUME_MARGIN_NS = 60 * SECOND


class Update(NamedTuple):
    node: RemoteNode
    message: StreamWindowsResponse


class Follower:
    """`since` gives the time on a node's own clock from which its windows are wanted."""

    def __init__(
        self,
        members: Members,
        request: StreamWindowsRequest,
        since: Callable[[RemoteNode], int],
        updates: queue.Queue[Update],
    ) -> None:
        self.has_connected = False
        self._members, self._request, self._since, self._updates = members, request, since, updates
        self._stopped = threading.Event()
        self._lock = threading.Lock()
        # By host, since a pod comes back under another address.
        self._seen: dict[str, SeenWindows] = defaultdict(SeenWindows)
        self._heard_s: dict[RemoteNode, float] = {}
        """Of the nodes whose streams are open."""
        self._followed: set[RemoteNode] = set()
        self._follow_new_nodes()
        if any(not node.client.address.startswith("unix:") for node in members.nodes):
            _in_background(self._probe_silent_nodes)
        if members.names:
            _in_background(self._rescan)

    def stop(self) -> None:
        self._stopped.set()

    def _follow_new_nodes(self) -> None:
        nodes = self._members.nodes
        for node in nodes:
            if node not in self._followed:
                _in_background(self._follow, node)
        self._followed = set(nodes)

    def _rescan(self) -> None:
        names = self._members.names
        while True:
            for name in names:
                if self._stopped.wait(max(_RESCAN_S / len(names), _SHORTEST_LOOKUP_GAP_S)):
                    return
                self._members.rescan(name)
                self._follow_new_nodes()

    def _follow(self, node: RemoteNode) -> None:
        request, latest_ns = StreamWindowsRequest(), 0
        request.CopyFrom(self._request)
        while not self._stopped.is_set() and node in self._members.nodes:
            try:
                if not self._connect(node):
                    return
                request.since_unix_ns = max(self._since(node), latest_ns - _RESUME_MARGIN_NS)
                for message in node.client.subscribe(request):
                    latest_ns = max(latest_ns, message.end_unix_ns)
                    self._deliver(node, message)
                    if self._stopped.is_set() or (request.attachment_id and message.end_reason):
                        return
                error: OpprofdError = UnreachableError(f"the daemon at {node.client.address} has stopped")
            except OpprofdError as failure:
                error = failure
            except ValueError:  # how gRPC says that the channel was closed
                if not self._stopped.is_set() and node in self._members.nodes:
                    raise
                return
            finally:
                with self._lock:
                    self._heard_s.pop(node, None)
            if self._stopped.is_set():
                return
            node.error, node.up = error, False
            if isinstance(error, REFUSALS):
                return
            self._stopped.wait(_RETRY_S)

    def _connect(self, node: RemoteNode) -> bool:
        if not self._members.admits(node):
            return False
        node.synchronize()
        if self._request.job:  # an old daemon fails here, and would send every job's windows
            node.client.jobs(self._request.job)
        with self._lock:
            self._heard_s[node] = time.monotonic()
            node.up, node.error, self.has_connected = True, None, True
        return True

    def _deliver(self, node: RemoteNode, message: StreamWindowsResponse) -> None:
        with self._lock:
            self._heard_s[node] = time.monotonic()
            message = self._seen[node.host].unseen(message)
            node.up, node.error = True, None
        if node.clock_offset_ns:
            shift_clock(message, -node.clock_offset_ns)
        while not self._stopped.is_set():
            with contextlib.suppress(queue.Full):
                return self._updates.put(Update(node, message), timeout=1)

    def _probe_silent_nodes(self) -> None:
        """TCP notices a cut link only when it has something to send, and a proxy may forbid frequent pings."""
        probes: dict[RemoteNode, Future[None]] = {}
        pool = ThreadPoolExecutor(PARALLEL_CALLS)
        while not self._stopped.wait(_RETRY_S):
            probes = {node: probe for node, probe in probes.items() if not probe.done()}
            with self._lock:
                silent = [
                    node for node, at_s in self._heard_s.items() if time.monotonic() - at_s > _SILENCE_S
                ]
            with contextlib.suppress(RuntimeError):  # the interpreter is exiting
                probes |= {node: pool.submit(self._probe, node) for node in silent if node not in probes}
        pool.shutdown(wait=False, cancel_futures=True)

    def _probe(self, node: RemoteNode) -> None:
        began_s, error = time.monotonic(), None
        try:
            node.client.info(PROBE_TIMEOUT_S)
        except OpprofdError as failure:
            error = failure
        with self._lock:
            if self._heard_s.get(node, began_s) < began_s:  # the same stream is open, and still silent
                self._heard_s[node] = time.monotonic()
                node.error, node.up = error, error is None


def _in_background(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()
