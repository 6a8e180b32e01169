"""The agent's thread. It serves one daemon at a time, and between daemons it sleeps with no timer."""

from __future__ import annotations

import _thread
import contextlib
import os
import select
import socket
import threading  # here, on the main thread: were ours first to import it, the job would wait for us at exit
import time
from typing import Any

from . import channel
from .channel import Channel
from .sockets import Sockets

_TICK_S = 0.08
_FIRST_LEASE_S = 10.0
_LONGEST_LEASE_S = 60.0
# A longer gap between ticks means that the job stood still, perhaps together with its daemon.
_LONGEST_TICK_S = 0.5
_LAST_WORDS_S = 0.5
_PACKETS_PER_TICK = 256
_PAUSE_AFTER_STRANGER_S = 0.02


class Server:
    def __init__(self, method: str) -> None:
        self.importing = threading.RLock()
        self._method = method
        self._sockets = Sockets()
        self._channel: Channel | None = None
        self._session: Any = None
        self._lease_s = 0.0
        self._ticked_at = 0.0
        self._tick_s = _TICK_S
        self._closed_sessions: list[Any] = []
        """Those that still have hooks in the job."""
        self.stopping = False
        self._running = _thread.allocate_lock()
        self._running.acquire()

    def reachable(self) -> bool:
        return self._sockets.intact()

    def run(self) -> None:
        try:
            while self._turn():
                pass
            self._end_session("the job is exiting" if self.stopping else "the job closed the agent's socket")
        finally:
            self.release()
            self._running.release()
        while not self.stopping and not self._clean_up():
            time.sleep(_TICK_S)

    def stop(self, timeout_s: float) -> None:
        """From another thread: ends the session, and waits for its last messages to go out."""
        self.stopping = True
        self._sockets.wake()
        self._running.acquire(timeout=timeout_s)

    def release(self, forked: bool = False) -> None:
        self._sockets.close()
        if self._channel:
            self._channel.close(forked)

    def _turn(self) -> bool:
        if not self._sockets.intact():  # their numbers may be the job's by now, and never wake us
            return False
        entrances = (self._sockets.receiver.fd, self._sockets.listener.fd)
        poll = select.poll()
        for fd in entrances:
            poll.register(fd, select.POLLIN)
        if self._channel:
            poll.register(self._channel.end.fd, select.POLLIN | (select.POLLOUT * self._channel.backlog))
        dormant = self._clean_up() and not self._channel
        ready = [fd for fd, _ in poll.poll(None if dormant else self._tick_s * 1000)]
        if self.stopping or not self._sockets.intact():
            return False
        if self._channel:  # first, so that a daemon that has gone makes room for one that waits
            self._serve(self._channel)
        for fd in set(ready).intersection(entrances):
            connection = self._sockets.admit(fd)
            if connection:
                self._begin_session(connection)
            else:
                time.sleep(_PAUSE_AFTER_STRANGER_S)  # whoever keeps connecting must not keep the GIL
        return True

    def _begin_session(self, connection: socket.socket) -> None:
        link = Channel(connection)
        if self._channel:
            link.send(channel.END, {"cause": "another opprofd is tracing this process", "busy": True})
            link.close()
            return
        self._channel, self._lease_s, self._ticked_at = link, _FIRST_LEASE_S, time.monotonic()
        link.send(channel.HELLO, {"protocol": channel.PROTOCOL, "pid": os.getpid(), "method": self._method})
        try:
            with self.importing:
                from . import tracing

            self._session = tracing.TraceSession(link.emit)
        except Exception as error:
            self._end_session(f"the agent could not start: {error!r}")

    def _serve(self, link: Channel) -> None:
        now = time.monotonic()
        self._lease_s -= min(now - self._ticked_at, _LONGEST_TICK_S)
        self._ticked_at = now
        try:
            if not link.end.intact():
                raise EOFError
            for _ in range(_PACKETS_PER_TICK):
                packet = link.receive()
                if packet is None:
                    break
                self._obey(*packet)
            if self._lease_s <= 0:
                self._end_session("the agent's lease ran out", heard=False)
                return
            self._tick_s = self._session.tick_s  # first, so that an import cannot end unseen
            self._session.tick()
            link.flush()
            link.report_losses()
        except EOFError:
            self._end_session("", heard=False)
        except Exception as error:
            self._end_session(f"the agent failed: {error!r}")

    def _obey(self, kind: bytes, value: Any) -> None:
        if kind == channel.RENEW and 0 < value <= _LONGEST_LEASE_S:
            self._lease_s = value
        elif kind == channel.MESSAGE and isinstance(value, dict):
            self._session.handle(value)
        else:
            raise ValueError(f"unknown command {kind!r}")

    def _clean_up(self) -> bool:
        for session in self._closed_sessions[:]:
            with contextlib.suppress(Exception):
                if not session.clean_up():
                    continue
            self._closed_sessions.remove(session)
        return not self._closed_sessions

    def _end_session(self, cause: str, heard: bool = True) -> None:
        """Goes dormant. `cause` is for the daemon, and empty if that has gone."""
        link, session, self._session = self._channel, self._session, None
        if session is not None:
            self._tick_s = _TICK_S
            self._closed_sessions.append(session)
            with contextlib.suppress(Exception):
                session.close(heard)
        if link is None:
            return
        if cause:
            link.send(channel.END, {"cause": cause[:1000]})
            deadline = time.monotonic() + _LAST_WORDS_S
            while link.backlog and time.monotonic() < deadline:
                time.sleep(0.005)
                link.flush()
        link.close()
        self._channel = None
