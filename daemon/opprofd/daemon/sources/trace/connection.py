"""Keeping a link to one process's agent, on a thread of its own: loading may take seconds, or never end."""

import contextlib
import threading
import time
from collections.abc import Callable

from opprofd.common.errors import OpprofdError
from opprofd.daemon.sources.base import as_expected_error
from opprofd.daemon.sources.trace import inject, messages
from opprofd.daemon.sources.trace.inject.link import close_all
from opprofd.daemon.targets.exits import ExitCode
from opprofd.daemon.targets.target import Target

_CONNECT_TIMEOUT_S = 20
_RECEIVE_TIMEOUT_S = 0.5
_RECONNECT_S = 2
_FIRST_RETRY_S = 15
_LONGEST_RETRY_S = 900
_EXITING = "the job is exiting"


class AgentConnection:
    """`receive` owns the descriptors that it is given. `changed` is called when the link comes or goes."""

    def __init__(
        self,
        target: Target,
        receive: Callable[[messages.Report, list[int]], None],
        changed: Callable[[], None],
    ) -> None:
        self.link: inject.AgentLink | None = None
        self.method = ""
        self.failure: OpprofdError | None = None
        """Why there is no link. With neither, the agent is being loaded, or the job has ended."""
        self.loading = True
        """Until the first try is over."""
        self.injecting = True
        """During any try at loading, and for good if the job ends in one."""
        self.exit_code = ExitCode(target)
        self.cpu_ns = 0
        self.dropped = 0
        """Messages that the agent gave up, over all links."""
        self._target = target
        self._receive = receive
        self._changed = changed
        self._closed = threading.Event()

    def open(self) -> None:
        threading.Thread(target=self._run, name=f"trace-{self._target.pid}", daemon=True).start()

    def send(self, command: messages.Command) -> bool:
        link = self.link
        if link is not None:
            with contextlib.suppress(OpprofdError):
                link.send(messages.encode(command))
                return True
        return False

    def close(self) -> None:
        self._closed.set()
        self.exit_code.close()
        if link := self.link:
            link.close()

    def _run(self) -> None:
        # Each try at loading may pause the job for a moment, so they become rare.
        retry_s, reconnect_s = _FIRST_RETRY_S, _RECONNECT_S
        while self._target.alive():
            linked, failure = self._serve()
            ended = self._closed.is_set() or failure.cause == _EXITING
            if not ended:  # a process's descriptors close a moment before it is seen to be dead
                self._closed.wait(0.1)
            ended = ended or not self._target.alive()
            self.injecting &= ended
            self.failure = None if linked and ended else failure
            self.link, self.loading = None, False
            self._changed()
            if ended or self._closed.wait(reconnect_s if linked else retry_s):
                return
            retry_s, reconnect_s = min(2 * retry_s, _LONGEST_RETRY_S), min(2 * reconnect_s, _LONGEST_RETRY_S)
        self.loading = False
        self._changed()

    def _serve(self) -> tuple[bool, OpprofdError]:
        """Whether there was a link, and why there is none now."""
        link, self.injecting = None, True
        try:
            link = inject.connect(self._target, _CONNECT_TIMEOUT_S)
            self.link, self.method, self.failure, self.loading = link, link.method, None, False
            self.injecting = False
            self._changed()
            while not self._closed.is_set():
                self._receive_one(link)
            return True, OpprofdError("profiling ended")
        except Exception as error:
            return link is not None, as_expected_error(error, f"tracing process {self._target.pid}")
        finally:
            if link is not None:
                link.close()

    def _receive_one(self, link: inject.AgentLink) -> None:
        dropped_before = link.dropped
        try:
            received = link.receive(_RECEIVE_TIMEOUT_S)
        finally:
            self.dropped += max(0, link.dropped - dropped_before)
        self.cpu_ns = time.thread_time_ns()
        if received is not None:
            message, descriptors = received
            try:
                report = messages.decode(message)
            except OpprofdError:
                close_all(descriptors)
                raise
            self._receive(report, descriptors)
