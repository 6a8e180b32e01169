"""A socket that every local user may open, and on which the kernel says who they are.

grpcio does not expose SO_PEERCRED. So we accept each connection ourselves, and relay it to a gRPC server that
exists for that one user, on a socket in the state folder which only the daemon can open.
"""

import asyncio
import contextlib
import itertools
import logging
import os
import socket
import stat
import struct
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path

import grpc

from opprofd.common.endpoints import Endpoint, parse_endpoint
from opprofd.common.errors import OpprofdError, UsageError
from opprofd.daemon.api.listeners import require_free
from opprofd.daemon.linux import procfs

log = logging.getLogger(__name__)

_UCRED = struct.Struct("iII")  # pid, uid, gid
_MOST_CONNECTIONS, _MOST_OF_ONE_USER = 2048, 128
_CHUNK_BYTES = 2**16
_LINGER_S = 1


@dataclass
class _UserServer:
    server: grpc.aio.Server
    path: str
    started: asyncio.Task[None]
    connections: int = 0


def prepare_user_socket(path: str, others: list[Endpoint]) -> Endpoint:
    """Comes before the other sockets, for which a missing folder would be made private."""
    endpoint = parse_endpoint("unix:" + path.removeprefix("unix:"))
    if endpoint in others:
        raise UsageError(f"--listen and --user-socket both name {path}", "give each a path of its own")
    for folder in reversed(Path(endpoint.path).parents):
        if not folder.exists():
            folder.mkdir()
            folder.chmod(0o755)
        elif not folder.stat().st_mode & (stat.S_IXGRP | stat.S_IXOTH):
            log.warning("no user can reach --user-socket until %s lets them in: chmod o+x it", folder)
    require_free(endpoint.path)
    return endpoint


class UserSocket:
    def __init__(self, state_dir: Path, server_for: Callable[[int], grpc.aio.Server]) -> None:
        # The state folder's own path may be too long for a socket.
        self._folder = procfs.path("self", f"fd/{os.open(state_dir, os.O_PATH | os.O_DIRECTORY)}")
        self._server_for = server_for
        self._users: dict[int, _UserServer] = {}
        self._numbers = itertools.count()
        self._listener: asyncio.Server | None = None
        for left in state_dir.glob("user-*.socket"):  # by a daemon that was killed
            left.unlink()

    async def listen(self, endpoint: Endpoint) -> None:
        try:
            self._listener = await asyncio.start_unix_server(self._relay, endpoint.path)
            os.chmod(endpoint.path, 0o666)
        except OSError as error:
            raise OpprofdError(
                f"cannot listen on {endpoint}: {error.strerror}", "choose another --user-socket"
            ) from None

    async def stop(self, grace_s: float) -> None:
        if self._listener is not None:
            self._listener.close()
        await asyncio.gather(*(user.server.stop(grace_s) for user in self._users.values()))

    async def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        peer = writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size)
        _, uid, _ = _UCRED.unpack(peer)
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
            if self._has_room(uid):
                async with self._server_of(uid) as path:
                    inner_reader, inner_writer = await asyncio.open_unix_connection(path)
                    await asyncio.gather(_copy(reader, inner_writer), _copy(inner_reader, writer))

    def _has_room(self, uid: int) -> bool:
        own = self._users[uid].connections if uid in self._users else 0
        everyone = sum(user.connections for user in self._users.values())
        return own < _MOST_OF_ONE_USER and (uid == 0 or everyone < _MOST_CONNECTIONS)

    @contextlib.asynccontextmanager
    async def _server_of(self, uid: int) -> AsyncIterator[str]:
        """It lasts a little longer than the user's connections, since making one takes milliseconds."""
        if uid not in self._users:
            server, path = self._server_for(uid), f"{self._folder}/user-{next(self._numbers)}.socket"
            server.add_insecure_port(f"unix:{path}")
            self._users[uid] = _UserServer(server, path, asyncio.create_task(server.start()))
        user = self._users[uid]
        user.connections += 1
        try:
            await user.started
            yield user.path
        finally:
            user.connections -= 1
            await asyncio.sleep(_LINGER_S)
            if not user.connections and self._users.get(uid) is user:
                del self._users[uid]
                await user.server.stop(0)
                Path(user.path).unlink(missing_ok=True)


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Closing `writer` also ends the copy in the other direction."""
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(_CHUNK_BYTES):
            writer.write(data)
            await writer.drain()
