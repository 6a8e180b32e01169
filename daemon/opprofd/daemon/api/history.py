"""Every read of stored windows, each confined to what the caller may see."""

import asyncio
from collections.abc import AsyncIterator, Collection, Iterable, Iterator
from itertools import groupby
from typing import TYPE_CHECKING, TypeVar

from opprofd.analysis.window import present
from opprofd.analysis.window.parts import Parts
from opprofd.common.errors import OpprofdError
from opprofd.daemon.access.caller import Caller
from opprofd.daemon.access.windows import visible_windows
from opprofd.daemon.api.derived import prepare_parts
from opprofd.daemon.node.storage import LatestEvents
from opprofd.protos.v1.service_pb2 import GetExcerptRequest, GetExcerptResponse, GetHistoryRequest
from opprofd.protos.v1.window_pb2 import Window

if TYPE_CHECKING:  # a private daemon does not load it
    from opprofd.analysis.recording import NodeHistory

_Item = TypeVar("_Item")
_MESSAGE_BYTES = 2**20
_DAMAGED = "a file of its history is damaged, so some windows may be missing"
_GAP = "its history could not be written for a while, so some windows may be missing"


async def in_threads(items: Iterator[_Item]) -> AsyncIterator[_Item]:
    while (item := await asyncio.to_thread(next, items, None)) is not None:
        yield item


class StoredHistory:
    """Its generators block, so `in_threads` runs them."""

    def __init__(self, storage: "NodeHistory | LatestEvents") -> None:
        self._storage = storage

    def intervals(self, request: GetHistoryRequest, caller: Caller) -> Iterator[list[Window]]:
        """Runs of windows that belong to one interval of one attachment."""
        ids = [*filter(None, [request.attachment_id]), *request.attachment_ids] or None
        period = present(request, "since_unix_ns"), present(request, "until_unix_ns")
        windows = self._traced(ids, *period) if request.only_traced else self._storage.windows(ids, *period)
        parts: Parts = frozenset(request.parts)
        for _, run in groupby(
            visible_windows(windows, caller), lambda window: (window.attachment_id, window.sequence)
        ):
            batch = list(run)
            for window in batch:
                prepare_parts(window, parts)
            yield batch

    def excerpt(self, request: GetExcerptRequest, caller: Caller) -> Iterator[GetExcerptResponse]:
        period = present(request, "since_unix_ns"), present(request, "until_unix_ns")
        with self._storage.excerpts(request.attachment_ids or None, *period, request.ranks) as found:
            excerpts, damaged = found
            for excerpt in excerpts:
                excerpt.keep_only(caller.sees_recorded)
            streams, sent, has_gap = sum(map(len, excerpts)), 0, False
            for excerpt in filter(None, excerpts):
                try:
                    for total, history in excerpt.by_stream():
                        yield from _messages(
                            visible_windows([total], caller), visible_windows(history, caller), sent / streams
                        )
                        sent += 1
                    has_gap = has_gap or bool(excerpt.recording.counters())
                except OpprofdError:  # the other files are still good
                    damaged += 1
            yield GetExcerptResponse(
                ranks=sorted({rank for excerpt in excerpts for rank in excerpt.ranks}),
                notes=[_DAMAGED] * bool(damaged) + [_GAP] * has_gap,
                progress=1,
            )

    def _traced(
        self, ids: Collection[str] | None, since_ns: int | None, until_ns: int | None
    ) -> Iterator[Window]:
        with self._storage.excerpts(ids, since_ns, until_ns) as (excerpts, _):
            for excerpt in excerpts:
                yield from excerpt.traced_windows()


def _messages(
    totals: Iterable[Window], history: Iterable[Window], progress: float
) -> Iterator[GetExcerptResponse]:
    message = GetExcerptResponse(totals=totals, progress=progress)
    size = message.ByteSize()
    for window in history:
        if size >= _MESSAGE_BYTES:
            yield message
            message, size = GetExcerptResponse(progress=progress), 0
        message.history.add().CopyFrom(window)  # quicker than append
        size += window.ByteSize()
    yield message
