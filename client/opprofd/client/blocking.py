"""The blocking client of one daemon."""

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import grpc

from opprofd.client.channel import CALL_TIMEOUT_S, BaseClient, translated_errors
from opprofd.client.jobs import JobEnd, job_among, stream_request
from opprofd.protos.v1 import inspect_pb2, service_pb2
from opprofd.protos.v1.service_pb2 import Attachment, Job, Part, Settings, StreamWindowsResponse
from opprofd.protos.v1.window_pb2 import Window

_Response = TypeVar("_Response")


class Client(BaseClient):
    """Speaks to the daemon at `address`, or starts a private one that ends with `close`.

    A call that fails raises OpprofdError, with the cause and the remedy.
    """

    _api = grpc

    def attach(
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
        return self._call(self._stub.Attach, request).attachment

    def detach(self, *attachment_ids: str, job: str | None = None) -> list[str]:
        request = service_pb2.DetachRequest(attachment_ids=self._ids(attachment_ids, job))
        return list(self._call(self._stub.Detach, request).attachment_ids)

    def detach_all(self) -> list[str]:
        return list(self._call(self._stub.Detach, service_pb2.DetachRequest(all=True)).attachment_ids)

    def attachments(self) -> list[Attachment]:
        return list(self._call(self._stub.ListAttachments, service_pb2.ListAttachmentsRequest()).attachments)

    def jobs(self, job: str = "") -> list[Job]:
        """This node's part of each job that it profiles or remembers."""
        return list(self._call(self._stub.ListJobs, service_pb2.ListJobsRequest(job=job)).jobs)

    def digests(self, job: str = "", timeout_s: float = CALL_TIMEOUT_S) -> service_pb2.GetDigestsResponse:
        """A few figures of each trainer being profiled."""
        return self._call(self._stub.GetDigests, service_pb2.GetDigestsRequest(job=job), timeout_s)

    def recent_windows(
        self, attachment_id: str, pids: Iterable[int], timeout_s: float = CALL_TIMEOUT_S
    ) -> Iterator[Window]:
        """About the last minute of these trainers and their workers."""
        request = service_pb2.GetRecentWindowsRequest(attachment_id=attachment_id, pids=pids)
        for response in self._responses(self._stub.GetRecentWindows, request, timeout_s):
            yield from response.windows

    def stream(
        self,
        attachment_id: str = "",
        parts: Sequence[Part.ValueType] = (),
        since_unix_ns: int | None = None,
        job: str | None = None,
    ) -> Iterator[StreamWindowsResponse]:
        """A message for each interval: of one attachment from its start to its end, or of all from now on.

        That of a `job` goes from now to the job's end.
        """
        if job is not None:
            return self._job_stream(job, attachment_id, parts, since_unix_ns)
        if attachment_id and since_unix_ns is None:
            since_unix_ns = 0
        request = service_pb2.StreamWindowsRequest(
            attachment_id=attachment_id, parts=parts, since_unix_ns=since_unix_ns
        )
        return self.subscribe(request)

    def subscribe(self, request: service_pb2.StreamWindowsRequest) -> Iterator[StreamWindowsResponse]:
        """The stream as the daemon gives it. Release a14cc4c ignores the request's `job`."""
        return self._responses(self._stub.StreamWindows, request)

    def history(
        self,
        attachment_id: str = "",
        since_unix_ns: int | None = None,
        until_unix_ns: int | None = None,
        *,
        job: str | None = None,
        attachment_ids: Sequence[str] = (),
        only_traced: bool = False,
    ) -> Iterator[Window]:
        """A daemon of release a14cc4c ignores the last two arguments."""
        if job is not None:
            also_named = attachment_id or attachment_ids
            attachment_ids = job_among(self.jobs(), job, also_named, running=False).attachment_ids
        request = service_pb2.GetHistoryRequest(
            attachment_id=attachment_id,
            since_unix_ns=since_unix_ns,
            until_unix_ns=until_unix_ns,
            attachment_ids=attachment_ids,
            only_traced=only_traced,
        )
        for response in self._responses(self._stub.GetHistory, request):
            yield from response.windows

    def excerpt(self, request: service_pb2.GetExcerptRequest) -> Iterator[service_pb2.GetExcerptResponse]:
        """What `read_history` makes a report of."""
        return self._responses(self._stub.GetExcerpt, request)

    def events(self, capture_id: str) -> bytes:
        """A traced window's raw events, for `EventList.decode`."""
        request = service_pb2.GetEventsRequest(capture_id=capture_id)
        return b"".join(
            piece.data for piece in self._responses(self._stub.GetEvents, request, CALL_TIMEOUT_S)
        )

    def trace(
        self,
        *attachment_ids: str,
        steps: int | None = None,
        at_unix_ns: int | None = None,
        job: str | None = None,
    ) -> list[str]:
        """Asks for one traced window, of every attachment unless some are named."""
        ids = self._ids(attachment_ids, job)
        request = service_pb2.TraceRequest(attachment_ids=ids, steps=steps, at_unix_ns=at_unix_ns)
        return list(self._call(self._stub.Trace, request).attachment_ids)

    def processes(self) -> inspect_pb2.ListProcessesResponse:
        return self._call(self._stub.ListProcesses, inspect_pb2.ListProcessesRequest())

    def check(self, pid: int | None = None) -> inspect_pb2.CheckResponse:
        return self._call(self._stub.Check, inspect_pb2.CheckRequest(pid=pid))

    def dump(
        self,
        pid: int | None = None,
        no_children: bool = False,
        job: str | None = None,
        attachment_ids: Sequence[str] = (),
    ) -> inspect_pb2.JobDump:
        """Every thread's stack now: of a process with its descendants, of a job, or of all that is profiled."""
        ids = self._ids(attachment_ids, job, pid)
        request = inspect_pb2.DumpRequest(pid=pid, no_children=no_children, attachment_ids=ids)
        return self._call(self._stub.Dump, request).dump

    def info(self, timeout_s: float = CALL_TIMEOUT_S) -> service_pb2.GetInfoResponse:
        return self._call(self._stub.GetInfo, service_pb2.GetInfoRequest(), timeout_s)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._channel.close()
            if self.daemon:
                self.daemon.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ids(self, given: Sequence[str], job: str | None, pid: int | None = None) -> Sequence[str]:
        return given if job is None else job_among(self.jobs(), job, given or pid).running_attachment_ids

    def _job_stream(
        self, name: str, attachment_id: str, parts: Sequence[Part.ValueType], since_unix_ns: int | None
    ) -> Iterator[StreamWindowsResponse]:
        job = job_among(self.jobs(), name, attachment_id)
        request, end = stream_request(job, parts, since_unix_ns), JobEnd(job)
        with contextlib.closing(self._responses(self._stub.StreamWindows, request)) as messages:
            for message in messages:
                yield message
                end.note(message)
                if end.has_come:
                    return

    def _call(
        self, method: Callable[..., _Response], request: Any, timeout_s: float | None = CALL_TIMEOUT_S
    ) -> _Response:
        if self.daemon:
            self.daemon.wait_until_ready()
        with translated_errors(self.address):
            return method(request, timeout=timeout_s, metadata=self._metadata)

    def _responses(
        self, method: Callable[..., Iterator[_Response]], request: Any, timeout_s: float | None = None
    ) -> Generator[_Response, None, None]:
        call: Any = self._call(method, request, timeout_s)
        try:
            with translated_errors(self.address):
                yield from call
        finally:
            call.cancel()
