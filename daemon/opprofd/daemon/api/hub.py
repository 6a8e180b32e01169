"""Fans intervals out to subscribers. Everything here runs on the event loop."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Iterator

from opprofd.analysis.window.parts import Parts, only_parts
from opprofd.common.errors import LimitError
from opprofd.protos.v1.service_pb2 import StreamWindowsResponse

QUEUE_MESSAGES = 64
QUEUE_BYTES = 16 * 2**20
_RECENT_MESSAGES = 4
_REMEMBERED_ENDED = 16
NOT_ONLY_YOURS = "it has taken in a process that is not yours, so only the operator sees it now"


class Subscription:
    """A bounded queue. When it is full the oldest interval goes, and the next one delivered says so."""

    def __init__(self, attachment_id: str, parts: Parts, may_see: Callable[[str], bool]) -> None:
        self.attachment_id = attachment_id
        self.parts = parts
        self._may_see = may_see
        self._shown = {attachment_id}
        self._queue: deque[tuple[StreamWindowsResponse, int]] = deque()
        self._bytes = 0
        self._dropped_windows = 0
        self._closed = False
        self._changed = asyncio.Event()

    def wants(self, attachment_id: str) -> bool:
        return self.attachment_id in ("", attachment_id) and self._may_see(attachment_id)

    def withdraw(self, message: StreamWindowsResponse) -> None:
        """To a user who may no longer see an attachment, it has ended."""
        if message.attachment_id in self._shown:
            self.offer(
                StreamWindowsResponse(
                    attachment_id=message.attachment_id,
                    end_unix_ns=message.end_unix_ns,
                    end_reason=NOT_ONLY_YOURS,
                ),
                0,
            )

    def offer(self, message: StreamWindowsResponse, size: int) -> int:
        """Returns how many windows had to go."""
        (self._shown.discard if message.end_reason else self._shown.add)(message.attachment_id)
        self._queue.append((message, size))
        self._bytes += size
        dropped = 0
        while len(self._queue) > 1 and (len(self._queue) > QUEUE_MESSAGES or self._bytes > QUEUE_BYTES):
            dropped += len(self._take().windows)
        self._dropped_windows += dropped
        self._changed.set()
        return dropped

    def close(self) -> None:
        self._closed = True
        self._changed.set()

    async def next(self) -> StreamWindowsResponse | None:
        """None once it is closed and empty."""
        while not self._queue:
            if self._closed:
                return None
            self._changed.clear()
            await self._changed.wait()
        shared = self._take()
        if not self._dropped_windows:
            return shared
        own = StreamWindowsResponse()
        own.CopyFrom(shared)
        own.dropped_windows += self._dropped_windows
        self._dropped_windows = 0
        return own

    def _take(self) -> StreamWindowsResponse:
        message, size = self._queue.popleft()
        self._bytes -= size
        return message


class Hub:
    def __init__(self, max_subscribers: int) -> None:
        self.dropped_windows = 0
        self._max_subscribers = max_subscribers
        self._subscriptions: set[Subscription] = set()
        # For a client that subscribes just after it attached, perhaps to a job that has already ended.
        self._recent: dict[str, deque[StreamWindowsResponse]] = {}
        self._ended: deque[str] = deque()

    @property
    def subscribers(self) -> int:
        return len(self._subscriptions)

    def is_followed(self, attachment_id: str) -> bool:
        return any(subscription.attachment_id == attachment_id for subscription in self._subscriptions)

    def remembers(self, attachment_id: str) -> bool:
        return attachment_id in self._recent

    def publish(self, message: StreamWindowsResponse) -> None:
        attachment_id = message.attachment_id
        self._recent.setdefault(attachment_id, deque(maxlen=_RECENT_MESSAGES)).append(message)
        if message.end_reason:
            self._ended.append(attachment_id)
            if len(self._ended) > _REMEMBERED_ENDED:
                self._recent.pop(self._ended.popleft(), None)
        by_parts: dict[Parts, tuple[StreamWindowsResponse, int]] = {}
        for subscription in self._subscriptions:
            if subscription.wants(attachment_id):
                if subscription.parts not in by_parts:
                    trimmed = only_parts(message, subscription.parts)
                    by_parts[subscription.parts] = trimmed, trimmed.ByteSize()
                self.dropped_windows += subscription.offer(*by_parts[subscription.parts])
            else:
                subscription.withdraw(message)

    @contextlib.contextmanager
    def subscribe(
        self, attachment_id: str, parts: Parts, since_unix_ns: int | None, may_see: Callable[[str], bool]
    ) -> Iterator[Subscription]:
        """What `may_see` refuses is never queued, so it does not even count among the dropped windows."""
        if len(self._subscriptions) >= self._max_subscribers:
            raise LimitError(
                f"the daemon has {self._max_subscribers} subscribers", "raise its --max-subscribers"
            )
        subscription = Subscription(attachment_id, parts, may_see)
        for name, messages in self._recent.items():
            for message in messages if subscription.wants(name) else ():
                wanted = since_unix_ns is not None and message.end_unix_ns > since_unix_ns
                if wanted or (attachment_id and message.end_reason):
                    subscription.offer(only_parts(message, parts), message.ByteSize())
        self._subscriptions.add(subscription)
        try:
            yield subscription
        finally:
            self._subscriptions.discard(subscription)

    def close(self) -> None:
        for subscription in self._subscriptions:
            subscription.close()
