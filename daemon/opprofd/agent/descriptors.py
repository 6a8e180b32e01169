"""A job may close descriptors that are not its own, and the numbers then go to its files.

So the agent makes sure that a socket is still its own before it uses or closes one.
"""

from __future__ import annotations

import contextlib
import os
import socket
from typing import Iterable


class OwnSocket:
    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        sock.set_inheritable(False)
        self.socket = sock
        self.fd = sock.fileno()
        self._identity = os.fstat(self.fd)

    def intact(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self.socket.fileno()), self._identity)
        except OSError:
            return False

    def close(self) -> None:
        if self.intact():
            self.socket.close()
        else:
            self.socket.detach()


def close_all(fds: Iterable[int]) -> None:
    for fd in fds:
        with contextlib.suppress(OSError):
            os.close(fd)
