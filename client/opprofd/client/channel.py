"""What the blocking and the async client share: credentials, the connection and the meaning of errors."""

import contextlib
import re
import ssl
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from opprofd.client.private_daemon import PrivateDaemon
from opprofd.common.endpoints import Endpoint, parse_endpoint
from opprofd.common.errors import (
    REMEDY_KEY,
    STATUS_NAMES,
    OpprofdError,
    OutdatedError,
    UnreachableError,
    UsageError,
)
from opprofd.common.text import read_text
from opprofd.common.tokens import read_tokens
from opprofd.protos.v1.service_pb2_grpc import ProfilerServiceStub

CALL_TIMEOUT_S = 60

CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", 64 * 2**20),
    ("grpc.enable_http_proxy", 0),  # a cluster's web proxy does not lead to its nodes
    ("grpc.initial_reconnect_backoff_ms", 500),
    ("grpc.min_reconnect_backoff_ms", 5000),  # gRPC's name for the connect timeout
    ("grpc.max_reconnect_backoff_ms", 3000),
    ("grpc.use_local_subchannel_pool", 1),
]
# A proxy with gRPC's default policy hangs up on a client that pings more often than every five minutes.
# The timeout is also TCP_USER_TIMEOUT: the kernel of a busy host acknowledges a call at once, and a cut link never.
TCP_OPTIONS = [
    ("grpc.keepalive_time_ms", 330_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]


@dataclass(frozen=True)
class Credentials:
    """A bearer token, and PEM data for TLS."""

    token: str | None = field(default=None, repr=False)
    ca: bytes | None = None
    certificate: bytes | None = None
    key: bytes | None = field(default=None, repr=False)

    @classmethod
    def from_files(
        cls,
        token_file: str | Path | None = None,
        tls_ca: str | Path | None = None,
        tls_cert: str | Path | None = None,
        tls_key: str | Path | None = None,
    ) -> "Credentials":
        if (tls_cert is None) != (tls_key is None):
            raise UsageError(
                "a client certificate and its key go together", "give both --tls-cert and --tls-key"
            )
        ca, certificate, key = (
            None if path is None else read_text(Path(path), flag).encode()
            for path, flag in ((tls_ca, "--tls-ca"), (tls_cert, "--tls-cert"), (tls_key, "--tls-key"))
        )
        try:  # gRPC would only say that it cannot connect
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            if tls_ca is not None:
                context.load_verify_locations(tls_ca)
            if tls_cert is not None:
                context.load_cert_chain(tls_cert, tls_key, password="")
        except ssl.SSLError as error:
            raise UsageError(
                f"the TLS files cannot be used: {error.reason or error}",
                "give PEM files, and the unencrypted key that belongs to the certificate",
            ) from None
        return cls(None if token_file is None else read_tokens(Path(token_file))[0], ca, certificate, key)

    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (("authorization", f"Bearer {self.token}"),) if self.token else ()


class BaseClient:
    _api: Any
    """grpc or grpc.aio."""

    def __init__(
        self, address: str | None = None, credentials: Credentials | None = None, server_name: str = ""
    ) -> None:
        """`server_name` is the one in the daemon's certificate, where the address is only one of that name's."""
        self.daemon = PrivateDaemon() if address is None else None
        endpoint = parse_endpoint(self.daemon.address if self.daemon else address or "")
        self.address = str(endpoint)
        credentials = credentials or Credentials()
        self._metadata = credentials.metadata()
        self._channel = _open_channel(self._api, endpoint, credentials, server_name)
        self._stub = ProfilerServiceStub(self._channel)
        self._closed = False


def _open_channel(api: Any, endpoint: Endpoint, credentials: Credentials, server_name: str) -> Any:
    """Beyond this machine it is always TLS, so a token never travels in the clear."""
    if endpoint.is_unix:
        return api.insecure_channel(endpoint.grpc_target, CHANNEL_OPTIONS)
    options: list[tuple[str, int | str]] = [*CHANNEL_OPTIONS, *TCP_OPTIONS]
    if server_name:
        options += [("grpc.ssl_target_name_override", server_name), ("grpc.default_authority", server_name)]
    elif endpoint.is_loopback and not (credentials.ca or credentials.certificate):
        return api.insecure_channel(endpoint.grpc_target, options)
    tls = grpc.ssl_channel_credentials(credentials.ca, credentials.key, credentials.certificate)
    return api.secure_channel(endpoint.grpc_target, tls, options)


@contextlib.contextmanager
def translated_errors(address: str) -> Iterator[None]:
    """Turns a failed call back into the error that the daemon raised."""
    try:
        yield
    except grpc.RpcError as error:
        raise _translate(error, address) from None


def _translate(error: Any, address: str) -> OpprofdError:
    code, details = error.code(), error.details() or ""
    remedy = next((value for key, value in error.trailing_metadata() or () if key == REMEDY_KEY), None)
    if remedy is None and code.name in ("UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED"):
        return UnreachableError(*_why_unreachable(address, details.lower()))
    if code.name == "UNIMPLEMENTED":
        return OutdatedError(
            f"the daemon at {address} is too old to list jobs or to tell them apart",
            "upgrade it; until then top, trace, dump and detach work there without --job",
        )
    kind = next((kind for kind, name in STATUS_NAMES.items() if name == code.name), OpprofdError)
    return kind(details, (remedy or b"").decode(errors="replace"))


def _why_unreachable(address: str, details: str) -> tuple[str, str]:
    """The cause and the remedy."""
    if "permission denied" in details:
        return (
            f"you may not open {address}",
            "only the daemon's own user and root can; use its --user-socket, if it has one",
        )
    if re.search("peer name|hostname verification", details):
        cause = f"the certificate of {address} was made for another name"
        return cause, "use a name that is in it, or make a new one with `opprofd credentials DIR --host NAME`"
    if re.search("certificate|ssl|tls", details):
        cause = f"the TLS handshake with {address} failed"
        return cause, "check --tls-ca, and --tls-cert if the daemon asks for client certificates"
    if re.search("socket closed|connection reset|end of tcp stream|broken pipe", details):
        cause = f"the daemon at {address} closed the connection"
        return cause, "check that it is running, and that the --tls-* flags match its own"
    return f"no daemon answers at {address}", "check the address, or start one with `opprofd serve`"
