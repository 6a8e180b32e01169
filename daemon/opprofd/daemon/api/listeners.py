"""Where the daemon listens. An unsafe place is refused."""

import os
import socket
import stat

import grpc

from opprofd.common.endpoints import Endpoint, parse_endpoint
from opprofd.common.errors import OpprofdError, UsageError
from opprofd.daemon.access.security import Security


def checked_endpoints(addresses: list[str], security: Security) -> list[Endpoint]:
    endpoints = [parse_endpoint(address) for address in addresses]
    for endpoint in endpoints:
        security.require_safe(endpoint, "--listen")
    return endpoints


def listen(server: grpc.aio.Server, endpoint: Endpoint, security: Security) -> Endpoint:
    """Returns the endpoint with its real port. The daemon's umask keeps a socket to its owner."""
    if endpoint.is_unix:
        require_free(endpoint.path)
    try:
        if endpoint.is_unix or (tls := security.grpc_tls()) is None:
            port = server.add_insecure_port(endpoint.grpc_target)
        else:
            port = server.add_secure_port(endpoint.grpc_target, tls)
    except RuntimeError:
        raise OpprofdError(
            f"cannot listen on {endpoint}", "check that nothing else uses it, and that this user and host may"
        ) from None
    return endpoint if endpoint.is_unix else endpoint._replace(port=port)


def require_free(path: str) -> None:
    """gRPC would silently take the socket away from a daemon that is still running."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(os.lstat(path).st_mode):
        raise UsageError(f"{path} exists and is not a socket", "choose another path")
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(path) == 0:
            raise OpprofdError(f"a daemon already listens on {path}", "use that one, or choose another path")
