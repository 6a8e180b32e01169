"""The asyncio client of one daemon. Its methods mean what the blocking client's do."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Sequence
from typing import Any, TypeVar

import grpc

from opprofd.client.channel import CALL_TIMEOUT_S, BaseClient, translated_errors
from opprofd.client.jobs import JobEnd, job_among, stream_request
from opprofd.protos.v1 import inspect_pb2, service_pb2
from opprofd.protos.v1.service_pb2 import Attachment, Job, Part, Settings, StreamWindowsResponse
from opprofd.protos.v1.window_pb2 import Window

_Response = TypeVar("_Response")


class AsyncClient(BaseClient):
    """Make it inside a running event loop, and use it in `async with`."""

    _api = grpc.aio

    async def attach(
        self,
        pids: int | Iterable[int],
        settings: Settings | None = None,
        *,
        wait_for_python: bool = False,
        needs_subscriber: bool = False,
    ) -> Attachment:
        request = service_pb2.AttachRequest(
            pids=[pids] if isinstance(pids, int) else pids,
            settings=settings,
            wait_for_python=wait_for_python,
            needs_subscriber=needs_subscriber,
        )
        return (await self._call(self._stub.Attach, request)).attachment

    async def detach(self, *attachment_ids: str, job: str | None = None) -> list[str]:
        request = service_pb2.DetachRequest(attachment_ids=await self._ids(attachment_ids, job))
        return list((await self._call(self._stub.Detach, request)).attachment_ids)

    async def detach_all(self) -> list[str]:
        return list((await self._call(self._stub.Detach, service_pb2.DetachRequest(all=True))).attachment_ids)

    async def attachments(self) -> list[Attachment]:
        request = service_pb2.ListAttachmentsRequest()
        return list((await self._call(self._stub.ListAttachments, request)).attachments)

    async def jobs(self, job: str = "") -> list[Job]:
        return list((await self._call(self._stub.ListJobs, service_pb2.ListJobsRequest(job=job))).jobs)

    def stream(
        self,
        attachment_id: str = "",
        parts: Sequence[Part.ValueType] = (),
        since_unix_ns: int | None = None,
        job: str | None = None,
    ) -> AsyncIterator[StreamWindowsResponse]:
        if job is not None:
            return self._job_stream(job, attachment_id, parts, since_unix_ns)
        if attachment_id and since_unix_ns is None:
            since_unix_ns = 0
        request = service_pb2.StreamWindowsRequest(
            attachment_id=attachment_id, parts=parts, since_unix_ns=since_unix_ns
        )
        return self._responses(self._stub.StreamWindows, request)

    async def history(
        self,
        attachment_id: str = "",
        since_unix_ns: int | None = None,
        until_unix_ns: int | None = None,
        *,
        job: str | None = None,
    ) -> AsyncIterator[Window]:
        ids = (
            ()
            if job is None
            else job_among(await self.jobs(), job, attachment_id, running=False).attachment_ids
        )
        request = service_pb2.GetHistoryRequest(
            attachment_id=attachment_id,
            since_unix_ns=since_unix_ns,
            until_unix_ns=until_unix_ns,
            attachment_ids=ids,
        )
        async for response in self._responses(self._stub.GetHistory, request):
            for window in response.windows:
                yield window

    async def events(self, capture_id: str) -> bytes:
        request = service_pb2.GetEventsRequest(capture_id=capture_id)
        pieces = self._responses(self._stub.GetEvents, request, CALL_TIMEOUT_S)
        return b"".join([piece.data async for piece in pieces])

    async def trace(
        self,
        *attachment_ids: str,
        steps: int | None = None,
        at_unix_ns: int | None = None,
        job: str | None = None,
    ) -> list[str]:
        ids = await self._ids(attachment_ids, job)
        request = service_pb2.TraceRequest(attachment_ids=ids, steps=steps, at_unix_ns=at_unix_ns)
        return list((await self._call(self._stub.Trace, request)).attachment_ids)

    async def processes(self) -> inspect_pb2.ListProcessesResponse:
        return await self._call(self._stub.ListProcesses, inspect_pb2.ListProcessesRequest())

    async def check(self, pid: int | None = None) -> inspect_pb2.CheckResponse:
        return await self._call(self._stub.Check, inspect_pb2.CheckRequest(pid=pid))

    async def dump(
        self, pid: int | None = None, no_children: bool = False, job: str | None = None
    ) -> inspect_pb2.JobDump:
        ids = await self._ids((), job, pid)
        request = inspect_pb2.DumpRequest(pid=pid, no_children=no_children, attachment_ids=ids)
        return (await self._call(self._stub.Dump, request)).dump

    async def info(self) -> service_pb2.GetInfoResponse:
        return await self._call(self._stub.GetInfo, service_pb2.GetInfoRequest())

    async def close(self) -> None:
        if not self._closed:
            self._closed = True
            await self._channel.close()
            if self.daemon:
                await asyncio.to_thread(self.daemon.close)

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _ids(self, given: Sequence[str], job: str | None, pid: int | None = None) -> Sequence[str]:
        return (
            given if job is None else job_among(await self.jobs(), job, given or pid).running_attachment_ids
        )

    async def _job_stream(
        self, name: str, attachment_id: str, parts: Sequence[Part.ValueType], since_unix_ns: int | None
    ) -> AsyncIterator[StreamWindowsResponse]:
        job = job_among(await self.jobs(), name, attachment_id)
        request, end = stream_request(job, parts, since_unix_ns), JobEnd(job)
        async with contextlib.aclosing(self._responses(self._stub.StreamWindows, request)) as messages:
            async for message in messages:
                yield message
                end.note(message)
                if end.has_come:
                    return

    async def _start(self, method: Any, request: Any, timeout_s: float | None) -> Any:
        if self.daemon:
            await asyncio.to_thread(self.daemon.wait_until_ready)
        return method(request, timeout=timeout_s, metadata=self._metadata)

    async def _call(self, method: Callable[..., _Response], request: Any) -> _Response:
        call: Awaitable[_Response] = await self._start(method, request, CALL_TIMEOUT_S)
        with translated_errors(self.address):
            return await call

    async def _responses(
        self, method: Any, request: Any, timeout_s: float | None = None
    ) -> AsyncGenerator[Any, None]:
        call = await self._start(method, request, timeout_s)
        try:
            with translated_errors(self.address):
                async for response in call:
                    yield response
        finally:
            call.cancel()
