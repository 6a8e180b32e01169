"""The two ways to connect to the agent, neither of which needs a file system.

The listener is an abstract socket, open to root and to the job's own user. The other is a socket pair. Only
a process that may ptrace the job can take a copy of its sending end (pidfd_getfd), and it then passes in a
connection of its own; that works from any network or user namespace.

The listener's name tells a daemon that the agent is there, and which descriptor the sending end is.
"""

from __future__ import annotations

import os
import socket
import struct

from .descriptors import OwnSocket

_UCRED = struct.Struct("iII")
_DESCRIPTOR = struct.Struct("i")
_OVERFLOW_UID = 65534
_EVERY_UID = ["0", "0", "4294967295"]


class Sockets:
    def __init__(self) -> None:
        self.receiver, self._sender = map(OwnSocket, socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        self.listener = OwnSocket(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        self._all = (self.receiver, self._sender, self.listener)
        try:
            # The random part keeps another user from taking the name first.
            name = f"\0opprofd-agent-{os.getpid()}-{self._sender.fd}-{os.urandom(8).hex()}"
            self.listener.socket.bind(name)
            self.listener.socket.listen(8)
        except OSError:
            self.close()
            raise

    def intact(self) -> bool:
        return all(own.intact() for own in self._all)

    def wake(self) -> None:
        if self._sender.intact():
            self._sender.socket.send(b"!", socket.MSG_NOSIGNAL)

    def admit(self, fd: int) -> socket.socket | None:
        """The connection that waits at `fd`, if it may come in."""
        try:
            return self._accept() if fd == self.listener.fd else self._receive()
        except OSError:
            return None

    def _accept(self) -> socket.socket | None:
        connection, _ = self.listener.socket.accept()
        _, uid, _ = _UCRED.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size))
        if uid in (0, os.geteuid()) and not _stands_for_strangers(uid):
            return connection
        connection.close()
        return None

    def _receive(self) -> socket.socket | None:
        room = socket.CMSG_LEN(_DESCRIPTOR.size)
        _, rights, _, _ = self.receiver.socket.recvmsg(1, room, socket.MSG_CMSG_CLOEXEC)
        return socket.socket(fileno=_DESCRIPTOR.unpack(rights[0][2])[0]) if rights else None

    def close(self) -> None:
        for own in self._all:
            own.close()


def _stands_for_strangers(uid: int) -> bool:
    """In a user namespace, every user from outside it appears as the overflow user."""
    if uid != _OVERFLOW_UID:
        return False
    try:
        with open("/proc/self/uid_map", "rb") as uid_map:
            return uid_map.read().decode().split() != _EVERY_UID
    except OSError:
        return True
