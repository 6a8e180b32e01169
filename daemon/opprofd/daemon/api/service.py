"""The RPCs. Whatever blocks is handed to a thread, and each answers only with what `CALLER` may see."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from functools import partial
from importlib.metadata import version
from typing import Any

import grpc

from opprofd.analysis.window import end_unix_ns, present
from opprofd.analysis.window.jobs import JobFilter, JobKey
from opprofd.analysis.window.sequences import SeenWindows
from opprofd.common.errors import NotFoundError, UsageError
from opprofd.daemon.access.caller import CALLER, Caller
from opprofd.daemon.access.policy import processes_of
from opprofd.daemon.access.windows import visible_interval, visible_windows
from opprofd.daemon.api.derived import with_parts
from opprofd.daemon.api.history import StoredHistory, in_threads
from opprofd.daemon.api.hub import Hub
from opprofd.daemon.inspection.candidates import list_candidates
from opprofd.daemon.inspection.checks import run_checks
from opprofd.daemon.inspection.dump import dump_processes
from opprofd.daemon.node.node import Node
from opprofd.daemon.sources.base import now_ns
from opprofd.daemon.sources.python.snapshot import take_snapshot
from opprofd.daemon.targets.job import JobWatcher
from opprofd.protos.v1 import inspect_pb2, service_pb2
from opprofd.protos.v1.service_pb2 import StreamWindowsResponse
from opprofd.protos.v1.service_pb2_grpc import ProfilerServiceServicer

_PIECE_BYTES = 2**20


class Service(ProfilerServiceServicer):
    def __init__(self, node: Node, hub: Hub) -> None:
        self._node = node
        self._hub = hub
        self._history = StoredHistory(node.storage)
        self._version = ""
        self._instance = secrets.token_hex(8)

    async def Attach(self, request: service_pb2.AttachRequest, context: Any) -> service_pb2.AttachResponse:
        caller = CALLER.get()
        return service_pb2.AttachResponse(
            attachment=await asyncio.to_thread(
                self._node.attach, request, caller.name, processes_of(caller.uid)
            )
        )

    async def Detach(self, request: service_pb2.DetachRequest, context: Any) -> service_pb2.DetachResponse:
        if request.all == bool(request.attachment_ids):
            raise UsageError("say what to detach", "give attachment ids, or --all")
        ids = await asyncio.to_thread(
            self._node.detach, None if request.all else request.attachment_ids, CALLER.get()
        )
        return service_pb2.DetachResponse(attachment_ids=ids)

    async def ListAttachments(self, request: Any, context: Any) -> service_pb2.ListAttachmentsResponse:
        return service_pb2.ListAttachmentsResponse(attachments=self._node.described(CALLER.get()))

    async def ListJobs(
        self, request: service_pb2.ListJobsRequest, context: Any
    ) -> service_pb2.ListJobsResponse:
        caller = CALLER.get()
        jobs = await asyncio.to_thread(
            self._node.jobs.listed, self._node.described(caller), request.job, caller
        )
        return service_pb2.ListJobsResponse(jobs=jobs)

    async def GetDigests(
        self, request: service_pb2.GetDigestsRequest, context: Any
    ) -> service_pb2.GetDigestsResponse:
        response = service_pb2.GetDigestsResponse(host=self._node.host)
        caller = CALLER.get()
        for entry in self._node.entries_of(caller):
            attachment = entry.attachment.describe()
            if not request.job or JobKey.of(attachment.job).is_named(request.job):
                digest = await asyncio.to_thread(entry.digests.digest, attachment, now_ns())
                if self._node.shows(caller, attachment.id):  # it may have taken in another user's process
                    response.digests.append(digest)
        response.unix_ns = now_ns()
        return response

    async def GetRecentWindows(
        self, request: service_pb2.GetRecentWindowsRequest, context: Any
    ) -> AsyncIterator[service_pb2.GetRecentWindowsResponse]:
        _compress_if_remote(context)
        caller = CALLER.get()
        for entry in self._node.entries_of(caller):
            if entry.attachment.spec.id == request.attachment_id:
                processes = entry.digests.windows(set(request.pids))
                while (windows := await asyncio.to_thread(next, processes, None)) is not None:
                    yield service_pb2.GetRecentWindowsResponse(windows=visible_windows(windows, caller))

    async def StreamWindows(
        self, request: service_pb2.StreamWindowsRequest, context: Any
    ) -> AsyncIterator[StreamWindowsResponse]:
        attachment_id, parts = request.attachment_id, frozenset(request.parts)
        caller = CALLER.get()
        may_see = partial(self._node.shows, caller)
        is_known = self._node.has(attachment_id) or self._hub.remembers(attachment_id)
        if attachment_id and not (is_known and may_see(attachment_id)):
            raise NotFoundError(
                f"there is no attachment {attachment_id[:64]}", "GetHistory has those that ended"
            )
        _compress_if_remote(context)
        since_ns = present(request, "since_unix_ns")
        seen, of_job = SeenWindows(), JobFilter(request.job)
        derives = service_pb2.PART_BREAKDOWN in parts  # which takes whole windows
        # Subscribed before the history is read, so that nothing falls between the two.
        with self._hub.subscribe(
            attachment_id, frozenset() if derives else parts, since_ns, may_see
        ) as subscription:
            await context.send_initial_metadata(())
            if since_ns is not None:
                earlier = service_pb2.GetHistoryRequest(
                    attachment_id=attachment_id, since_unix_ns=since_ns, parts=request.parts
                )
                async for windows in in_threads(self._history.intervals(earlier, caller)):
                    latest = windows[-1]
                    if not of_job.admits(latest.attachment_id, windows):
                        continue
                    yield seen.unseen(
                        StreamWindowsResponse(
                            attachment_id=latest.attachment_id,
                            sequence=latest.sequence,
                            end_unix_ns=end_unix_ns(latest),
                            windows=windows,
                        )
                    )
            while (message := await subscription.next()) is not None:
                if not of_job.admits(message.attachment_id, message.windows):
                    continue
                message = visible_interval(message, caller)
                unseen = seen.unseen(message)
                if unseen is message or unseen.windows or unseen.end_reason or unseen.dropped_windows:
                    yield await asyncio.to_thread(with_parts, unseen, parts) if derives else unseen
                if attachment_id and message.end_reason:
                    return

    async def GetHistory(
        self, request: service_pb2.GetHistoryRequest, context: Any
    ) -> AsyncIterator[service_pb2.GetHistoryResponse]:
        _compress_if_remote(context)
        async for windows in in_threads(self._history.intervals(request, CALLER.get())):
            yield service_pb2.GetHistoryResponse(windows=windows)

    async def GetExcerpt(
        self, request: service_pb2.GetExcerptRequest, context: Any
    ) -> AsyncIterator[service_pb2.GetExcerptResponse]:
        _compress_if_remote(context)
        async for message in in_threads(self._history.excerpt(request, CALLER.get())):
            yield message

    async def GetEvents(
        self, request: service_pb2.GetEventsRequest, context: Any
    ) -> AsyncIterator[service_pb2.GetEventsResponse]:
        data = await asyncio.to_thread(self._events, request.capture_id, CALLER.get())
        if data is None:
            raise NotFoundError(
                f"the daemon does not hold the events of {request.capture_id[:64]}", "ask for them sooner"
            )
        for offset in range(0, len(data), _PIECE_BYTES):
            yield service_pb2.GetEventsResponse(data=data[offset : offset + _PIECE_BYTES])

    async def Trace(self, request: service_pb2.TraceRequest, context: Any) -> service_pb2.TraceResponse:
        steps, at_ns = present(request, "steps"), present(request, "at_unix_ns")
        ids = await asyncio.to_thread(
            self._node.trace, request.attachment_ids or None, CALLER.get(), steps, at_ns
        )
        await asyncio.to_thread(self._node.confirm_trace, ids)
        return service_pb2.TraceResponse(attachment_ids=ids)

    async def ListProcesses(self, request: Any, context: Any) -> inspect_pb2.ListProcessesResponse:
        return await asyncio.to_thread(self._list_processes, CALLER.get())

    async def Check(self, request: inspect_pb2.CheckRequest, context: Any) -> inspect_pb2.CheckResponse:
        pid, caller = present(request, "pid"), CALLER.get()
        if pid is not None:
            caller.require_own(pid)
            self._node.policy.require_covered(pid)
        return inspect_pb2.CheckResponse(
            host=self._node.host, items=await asyncio.to_thread(run_checks, pid, caller.uid)
        )

    async def Dump(self, request: inspect_pb2.DumpRequest, context: Any) -> inspect_pb2.DumpResponse:
        return inspect_pb2.DumpResponse(dump=await asyncio.to_thread(self._dump, request, CALLER.get()))

    async def GetInfo(self, request: Any, context: Any) -> service_pb2.GetInfoResponse:
        self._version = self._version or version("opprofd")
        return service_pb2.GetInfoResponse(
            host=self._node.host,
            version=self._version,
            unix_ns=now_ns(),
            allow_trace=self._node.policy.allow_trace,
            instance=self._instance,
        )

    def _events(self, capture_id: str, caller: Caller) -> bytes | None:
        data = self._node.storage.events(capture_id)
        if data is None or caller.uid is None:
            return data
        process = self._node.storage.process_of_capture(capture_id)
        return data if process is not None and caller.sees_recorded(process) else None

    def _list_processes(self, caller: Caller) -> inspect_pb2.ListProcessesResponse:
        attached = self._node.attachment_ids_by_pid()
        covered = [
            candidate
            for candidate in list_candidates()
            if self._node.policy.covers(candidate.process.pid) and caller.sees_running(candidate.process.pid)
        ]
        for candidate in covered:
            attachment_id = attached.get(candidate.process.pid, "")
            candidate.attachment_id = attachment_id if self._node.shows(caller, attachment_id) else ""
        return inspect_pb2.ListProcessesResponse(host=self._node.host, processes=covered)

    def _dump(self, request: inspect_pb2.DumpRequest, caller: Caller) -> inspect_pb2.JobDump:
        if not request.HasField("pid"):
            self._node.audit.record("dump", caller.name)
            return self._node.dump(request.attachment_ids or None, caller)
        policy = self._node.policy
        caller.require_own(request.pid)
        policy.require_covered(request.pid)
        self._node.audit.record("dump", caller.name, pids=[request.pid])
        job = JobWatcher(
            [request.pid], take_snapshot, children=not request.no_children, command="dump", user=caller.uid
        )
        targets = [target for target in job.poll() if policy.covers(target.pid)]
        return dump_processes(targets, self._node.host, caller.uid)


def _compress_if_remote(context: Any) -> None:
    if not context.peer().startswith("unix:"):
        context.set_compression(grpc.Compression.Gzip)
