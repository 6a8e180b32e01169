"""Addresses, which the daemon and its clients must read alike."""

import ipaddress
import os
import re
from typing import NamedTuple
from urllib.parse import quote

from opprofd.common.errors import UsageError

DEFAULT_PORT = 7878

_MAX_SOCKET_PATH = 107
_HOST_AND_PORT = re.compile(r"(?:\[(?P<ipv6>[0-9a-fA-F:.]+)\]|(?P<host>[\w.-]*))(?::(?P<port>\d{1,5}))?")


class Endpoint(NamedTuple):
    path: str = ""
    host: str = ""
    port: int = 0

    @property
    def is_unix(self) -> bool:
        return bool(self.path)

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    @property
    def grpc_target(self) -> str:
        """gRPC reads a URI, in which a path's # or ? would end it and its % would be decoded."""
        return f"unix:{quote(os.fsencode(self.path))}" if self.path else str(self)

    def __str__(self) -> str:
        if self.path:
            return f"unix:{self.path}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_endpoint(text: str, default_port: int = DEFAULT_PORT) -> Endpoint:
    if text.startswith("unix:"):
        path = text.removeprefix("unix:").removeprefix("//")
        if path:
            path = os.path.abspath(os.path.expanduser(path))
            if len(os.fsencode(path)) > _MAX_SOCKET_PATH:
                raise UsageError(f"{path} is too long for a socket", f"use at most {_MAX_SOCKET_PATH} bytes")
            if "," in path:  # gRPC's clients take it for a list, even when it is quoted
                raise UsageError(f"{path} has a comma, which a socket's path must not", "choose another path")
            return Endpoint(path=path)
    elif text and not text.isdigit() and (match := _HOST_AND_PORT.fullmatch(text)):
        port = int(match["port"] or default_port)
        if port < 2**16:
            return Endpoint(host=match["ipv6"] or match["host"] or "0.0.0.0", port=port)
    raise UsageError(
        f"{text!r} is not an address", f"write unix:PATH or HOST:PORT, such as node1:{DEFAULT_PORT}"
    )
