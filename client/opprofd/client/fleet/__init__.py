"""Many daemons as one: a merged stream on this machine's clock, and commands sent to all at once."""

import queue
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import TypeVar

from opprofd.client.addresses import expand_addresses
from opprofd.client.blocking import Client
from opprofd.client.channel import Credentials
from opprofd.client.fleet.following import REFUSALS, Follower, Update
from opprofd.client.fleet.members import PARALLEL_CALLS, Members
from opprofd.client.fleet.node import PROBE_TIMEOUT_S, RemoteNode
from opprofd.client.jobs import FleetJob, JobEnd, JobList, merge_jobs
from opprofd.common.errors import NotFoundError, OpprofdError
from opprofd.common.units import SECOND
from opprofd.protos.v1.inspect_pb2 import JobDump
from opprofd.protos.v1.service_pb2 import Part, StreamWindowsRequest, StreamWindowsResponse

__all__ = ["Fleet", "FleetStream", "RemoteNode", "Update"]

_Result = TypeVar("_Result")

_POLL_S = 0.2
_TRACE_LEAD_NS = SECOND


class FleetStream(Iterator[StreamWindowsResponse]):
    """Messages that know their fleet, so that a report on them can name the nodes."""

    def __init__(self, fleet: "Fleet", messages: Generator[StreamWindowsResponse, None, None]) -> None:
        self.fleet, self._messages, self.close = fleet, messages, messages.close

    def __next__(self) -> StreamWindowsResponse:
        return next(self._messages)


class Fleet:
    """`daemons` are clients, addresses or node lists. A node that is down is retried, and the rest go on.

    A `job` is named by its id, by USER/ID, or by its name on Kubernetes.
    """

    def __init__(self, daemons: Iterable[Client | str], credentials: Credentials | None = None) -> None:
        daemons = list(daemons)
        addresses = expand_addresses(daemon for daemon in daemons if isinstance(daemon, str))
        clients = [daemon for daemon in daemons if isinstance(daemon, Client)]
        self._members = Members(clients, addresses, credentials)
        self._updates = self._new_queue()
        self._followers: list[Follower] = []

    @property
    def nodes(self) -> list[RemoteNode]:
        """Those behind one name come and go."""
        return self._members.nodes

    def rescan(self) -> None:
        """Looks the daemons' names up again, as following does by itself."""
        self._members.rescan()

    def require_one_node(self) -> None:
        """Returns as soon as any daemon answers. If none does, it raises the first one's error."""
        pool = ThreadPoolExecutor(PARALLEL_CALLS)
        probes = [pool.submit(node.client.info, PROBE_TIMEOUT_S) for node in self.nodes]
        try:
            if all(probe.exception() for probe in as_completed(probes)):
                probes[0].result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def has_tried_all(self) -> bool:
        """However short the following, a node is down only once its first call has failed."""
        return all(node.up or node.error for node in self.nodes)

    def refusal(self) -> OpprofdError | None:
        """Why following has ended, if every daemon has refused it."""
        errors = [node.error for node in self.nodes]
        return errors[0] if errors and all(isinstance(error, REFUSALS) for error in errors) else None

    def follow(
        self,
        attachment_id: str = "",
        parts: Sequence[Part.ValueType] = (),
        from_start: bool = False,
        job: FleetJob | None = None,
        recent_ns: int = 0,
    ) -> None:
        """Starts streaming from every node, for `next_update`. Each window comes once, also after a reconnection.

        It begins with the last `recent_ns`: for a job, the last that each node has sampled of it.
        """
        request = StreamWindowsRequest(
            attachment_id=attachment_id, parts=parts, job=job.key.full_name if job else ""
        )
        since = (lambda _: 0) if from_start else _from_now(job if recent_ns else None, recent_ns)
        self._followers.append(Follower(self._members, request, since, self._updates))

    def next_update(self, timeout_s: float) -> Update | None:
        return _next_in(self._updates, timeout_s)

    def stream(
        self, duration_s: float, parts: Sequence[Part.ValueType] = (), job: str | None = None
    ) -> FleetStream:
        """Follows all attachments of all nodes for this long, or those of one job for at most this long.

        It raises a daemon's error if all refuse, or if none has answered by the end.
        """
        return FleetStream(self, self._stream(duration_s, parts, job))

    def each(self, call: Callable[[RemoteNode], _Result]) -> dict[str, _Result | OpprofdError]:
        """Calls all nodes at once. By address: what each gave, or why it failed."""
        return self._each(call, self.nodes)

    def jobs(self, job: str = "") -> JobList:
        """The jobs that the daemons profile or remember, and the nodes that did not answer."""
        return merge_jobs(self.each(lambda node: node.client.jobs(job)))

    def job(self, name: str, running: bool = False) -> FleetJob:
        """The one job of that name."""
        return self._find(name, running)[0]

    def trace(self, steps: int | None = None, job: str | None = None) -> dict[str, list[str] | OpprofdError]:
        """Starts one traced window everywhere at the same moment."""
        ids, failed = self._reach(job)
        clocks = self._each(RemoteNode.synchronize, list(ids))
        at_ns = time.time_ns() + _TRACE_LEAD_NS

        def request(node: RemoteNode) -> list[str]:
            if error := clocks[node.client.address]:
                raise error
            return node.client.trace(*ids[node], steps=steps, at_unix_ns=at_ns + node.clock_offset_ns)

        return self._each(request, list(ids)) | failed

    def detach(self, job: str) -> dict[str, list[str] | OpprofdError]:
        ids, failed = self._reach(job)
        return self._each(lambda node: node.client.detach(*ids[node]), list(ids)) | failed

    def detach_all(self) -> dict[str, list[str] | OpprofdError]:
        return self.each(lambda node: node.client.detach_all())

    def dump(self, job: str | None = None) -> dict[str, JobDump | OpprofdError]:
        ids, failed = self._reach(job)
        return self._each(lambda node: node.client.dump(attachment_ids=ids[node]), list(ids)) | failed

    def close(self) -> None:
        for follower in self._followers:
            follower.stop()
        self._members.close()

    def __enter__(self) -> "Fleet":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _new_queue(self) -> queue.Queue[Update]:
        return queue.Queue(max(64, 2 * len(self.nodes)))

    def _find(self, name: str, running: bool) -> tuple[FleetJob, dict[str, OpprofdError]]:
        listing = self.jobs(name)
        try:
            return listing.one(name, running), listing.failed
        except NotFoundError:
            listing = listing if listing.jobs else self.jobs()  # to say which there are
        return listing.one(name, running), listing.failed

    def _reach(self, name: str | None) -> tuple[dict[RemoteNode, Sequence[str]], dict[str, OpprofdError]]:
        """The nodes to ask, each with its attachments of the job, and those that could not say. No ids mean all."""
        if name is None:
            return dict.fromkeys(self.nodes, ()), {}
        job, failed = self._find(name, running=True)
        parts = {node: job.parts.get(node.client.address) for node in self.nodes}
        return {
            node: ids for node, part in parts.items() if part and (ids := part.running_attachment_ids)
        }, failed

    def _each(
        self, call: Callable[[RemoteNode], _Result], nodes: Sequence[RemoteNode]
    ) -> dict[str, _Result | OpprofdError]:
        def attempt(node: RemoteNode) -> list[_Result | OpprofdError]:
            try:
                return [call(node)] if self._members.admits(node) else []
            except OpprofdError as error:
                return [error]

        pool = ThreadPoolExecutor(PARALLEL_CALLS)
        try:
            results = list(pool.map(attempt, nodes))
        finally:  # Ctrl-C must not wait for a long read, which `close` then cancels
            pool.shutdown(wait=False, cancel_futures=True)
        return {node.client.address: own[0] for node, own in zip(nodes, results, strict=True) if own}

    def _stream(
        self, duration_s: float, parts: Sequence[Part.ValueType], name: str | None
    ) -> Generator[StreamWindowsResponse, None, None]:
        since, updates = _from_now(), self._new_queue()
        job = None if name is None else self.job(name, running=True)
        request, end = StreamWindowsRequest(parts=parts, job=job.key.full_name if job else ""), JobEnd(job)
        follower = Follower(self._members, request, since, updates)
        self._followers.append(follower)
        deadline_s = time.monotonic() + duration_s
        try:
            while (left_s := deadline_s - time.monotonic()) > 0 and not end.has_come:
                if update := _next_in(updates, min(left_s, _POLL_S)):
                    end.note(update.message)
                    yield update.message
                elif refusal := self.refusal():
                    raise refusal
            while not self.has_tried_all():
                time.sleep(_POLL_S / 10)
            if not follower.has_connected:
                self.require_one_node()
        finally:
            follower.stop()
            self._followers.remove(follower)


def _from_now(job: FleetJob | None = None, recent_ns: int = 0) -> Callable[[RemoteNode], int]:
    now_ns = time.time_ns()

    def since(node: RemoteNode) -> int:
        part = job.parts.get(node.client.address) if job else None
        is_sampled = part and part.running_attachment_ids and part.end_unix_ns
        return (part.end_unix_ns if part and is_sampled else now_ns + node.clock_offset_ns) - recent_ns

    return since


def _next_in(updates: queue.Queue[Update], timeout_s: float) -> Update | None:
    try:
        return updates.get(timeout=max(timeout_s, 0))
    except queue.Empty:
        return None
