"""Where the daemon listens and with what credentials. An unsafe combination is refused."""

import os
import socket
import ssl
import stat
from dataclasses import dataclass
from pathlib import Path

import grpc

from opprofd.common.endpoints import MAKE_CREDENTIALS, Endpoint, parse_endpoint, read_server_tokens
from opprofd.common.errors import OpprofdError, UsageError
from opprofd.common.text import read_text
from opprofd.daemon.access.auth import Authenticator
from opprofd.daemon.options import ServeOptions


@dataclass(frozen=True)
class Security:
    authenticator: Authenticator
    grpc_tls: grpc.ServerCredentials | None
    http_tls: ssl.SSLContext | None
    needs_certificates: bool

    def require_safe(self, endpoint: Endpoint, flag: str, way_out: str = "") -> None:
        if endpoint.is_unix:
            return
        if not (self.authenticator.has_tokens or self.needs_certificates):
            raise UsageError(
                f"{flag} {endpoint} would be open to anyone who can reach it, other users of this host included",
                f"add --token-file, or --tls-ca for client certificates{way_out}; {MAKE_CREDENTIALS}",
            )
        if not endpoint.is_loopback and self.grpc_tls is None:
            raise UsageError(
                f"{flag} {endpoint} would send tokens and stacks over the network in the clear",
                f"add --tls-cert and --tls-key{way_out}; {MAKE_CREDENTIALS}",
            )


def load_security(options: ServeOptions) -> Security:
    authenticator = Authenticator(_tokens(options.token_file), _tokens(options.read_token_file))
    if set(authenticator.control_tokens) & set(authenticator.read_tokens):
        raise UsageError(
            "a read-only token is also a control token", f"use different ones; {MAKE_CREDENTIALS}"
        )
    if options.tls_cert is None or options.tls_key is None:
        if options.tls_cert or options.tls_key or options.tls_ca:
            raise UsageError(
                "TLS needs the daemon's certificate and key",
                f"give --tls-cert and --tls-key; {MAKE_CREDENTIALS}",
            )
        return Security(authenticator, None, None, needs_certificates=False)
    pair = (
        read_text(options.tls_key, "--tls-key").encode(),
        read_text(options.tls_cert, "--tls-cert").encode(),
    )
    ca = read_text(options.tls_ca, "--tls-ca") if options.tls_ca else None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(options.tls_cert, options.tls_key, password="")
        if ca is not None:
            context.load_verify_locations(options.tls_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except ssl.SSLError as error:
        raise UsageError(
            f"the TLS files cannot be used: {error.reason or error}",
            f"give PEM files, and the unencrypted key that belongs to the certificate; {MAKE_CREDENTIALS}",
        ) from None
    grpc_tls = grpc.ssl_server_credentials(
        [pair], ca.encode() if ca else None, require_client_auth=ca is not None
    )
    return Security(authenticator, grpc_tls, context, needs_certificates=ca is not None)


def _tokens(path: Path | None) -> list[str]:
    return read_server_tokens(path) if path else []


def checked_endpoints(addresses: list[str], security: Security) -> list[Endpoint]:
    endpoints = [parse_endpoint(address) for address in addresses]
    for endpoint in endpoints:
        security.require_safe(endpoint, "--listen")
    return endpoints


def listen(server: grpc.aio.Server, endpoint: Endpoint, security: Security) -> Endpoint:
    """Returns the endpoint with its real port. The daemon's umask keeps a socket to its owner."""
    if endpoint.is_unix:
        _require_free(endpoint.path)
    try:
        if endpoint.is_unix or security.grpc_tls is None:
            port = server.add_insecure_port(endpoint.grpc_target)
        else:
            port = server.add_secure_port(endpoint.grpc_target, security.grpc_tls)
    except RuntimeError:
        raise OpprofdError(
            f"cannot listen on {endpoint}", "check that nothing else uses it, and that this user and host may"
        ) from None
    return endpoint if endpoint.is_unix else endpoint._replace(port=port)


def _require_free(path: str) -> None:
    """gRPC would silently take the socket away from a daemon that is still running."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(os.lstat(path).st_mode):
        raise UsageError(f"{path} exists and is not a socket", "choose another path")
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(path) == 0:
            raise OpprofdError(f"a daemon already listens on {path}", "use that one, or choose another path")
