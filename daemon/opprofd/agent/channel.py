"""The agent's end of one connection. The daemon's end is sources/trace/inject/link.py.

Each packet of the SOCK_SEQPACKET socket is one byte, its kind, and then JSON.
"""

from __future__ import annotations

import _thread
import array
import collections
import json
import socket
from typing import Any, Sequence

from .descriptors import OwnSocket, close_all

PROTOCOL = 1

HELLO = b"H"  # to the daemon: the handshake
END = b"E"  # to the daemon: why the agent refuses or ends the connection
PART = b"P"  # to the daemon: the packet's text goes on in the next
DROPPED = b"D"  # to the daemon: how many messages have not fitted in the outbox so far
RENEW = b"R"  # to the agent: the lease, in seconds from now
MESSAGE = b"M"  # either way: for tracing

PACKET_BYTES = 32 * 1024
MAX_MESSAGE_BYTES = 4 * 1024 * 1024
MAX_DESCRIPTORS = 16
_MAX_WAITING_PACKETS = 512
# The job's own descriptors count against the same limit as those that wait here.
_MAX_WAITING_WITH_DESCRIPTORS = 32


class Channel:
    def __init__(self, sock: socket.socket) -> None:
        self.end = OwnSocket(sock)
        self._open = True
        self._dropped = self._reported_dropped = 0
        self._outbox: collections.deque[tuple[bytes, Sequence[int]]] = collections.deque()
        # Never waited for by a sender, which may be a signal handler that interrupted its holder.
        self._sending = _thread.allocate_lock()

    @property
    def backlog(self) -> bool:
        return bool(self._outbox)

    def emit(self, message: dict[str, Any], fds: Sequence[int] = ()) -> None:
        """Sends from any thread, and takes over the descriptors. It never blocks or raises."""
        self.send(MESSAGE, message, fds)

    def send(self, kind: bytes, value: object, fds: Sequence[int] = ()) -> None:
        try:
            text = json.dumps(value, separators=(",", ":")).encode()
        except (TypeError, ValueError, RecursionError):
            text = b""
        if not self._open or not text or not self._has_room(len(text), len(fds)):
            self._dropped += 1
            close_all(fds)
            return
        pieces = [text[start : start + PACKET_BYTES] for start in range(0, len(text), PACKET_BYTES)]
        packets: list[tuple[bytes, Sequence[int]]] = [(PART + piece, ()) for piece in pieces[:-1]]
        # One extend, so that the packets of two threads never interleave.
        self._outbox.extend([*packets, (kind + pieces[-1], tuple(fds))])
        self.flush()

    def _has_room(self, size: int, descriptors: int) -> bool:
        if size > MAX_MESSAGE_BYTES or descriptors > MAX_DESCRIPTORS:
            return False
        return len(self._outbox) < (_MAX_WAITING_WITH_DESCRIPTORS if descriptors else _MAX_WAITING_PACKETS)

    def report_losses(self) -> None:
        if self._dropped != self._reported_dropped and not self._outbox:
            self._reported_dropped = self._dropped
            self.send(DROPPED, self._dropped)

    def flush(self) -> None:
        if not self._sending.acquire(False):
            return
        try:
            while self._outbox and self._open and self.end.intact():
                packet, fds = self._outbox[0]
                rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
                try:
                    # MSG_NOSIGNAL: a job may have left SIGPIPE fatal.
                    self.end.socket.sendmsg([packet], rights, socket.MSG_NOSIGNAL)
                except BlockingIOError:
                    return
                except OSError:
                    self._dropped += 1
                self._outbox.popleft()
                close_all(fds)
        finally:
            self._sending.release()

    def receive(self) -> tuple[bytes, Any] | None:
        """The next packet's kind and value, if one has come. Raises EOFError once the daemon has gone."""
        try:
            packet = self.end.socket.recv(1 + PACKET_BYTES)
        except BlockingIOError:
            return None
        except OSError:
            packet = b""
        if not packet:
            raise EOFError
        return packet[:1], json.loads(packet[1:])

    def close(self, forked: bool = False) -> None:
        """In a forked child the lock's holder no longer exists, so it is not waited for."""
        self._open = False
        if not forked and self._sending.acquire(timeout=1):
            self._sending.release()
        if self.end.intact():  # if not, the job has closed these as well
            for _, fds in list(self._outbox):
                close_all(fds)
        self._outbox.clear()
        self.end.close()
