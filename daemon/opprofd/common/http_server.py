"""A small read-only HTTP server, for metrics and the live page."""

import gzip
import socket
import socketserver
import ssl
import threading
import time
from collections.abc import Callable, Mapping
from email.message import Message
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from opprofd.common.endpoints import Endpoint
from opprofd.common.errors import OpprofdError, UsageError

METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_MAX_CONNECTIONS = 32
_TIMEOUT_S = 10


class Request(NamedTuple):
    path: str
    query: dict[str, str]
    headers: Message
    certificate_pem: bytes | None
    """The client's, which TLS has verified."""


class Response(NamedTuple):
    status: HTTPStatus
    body: bytes = b""
    content_type: str = "text/plain; charset=utf-8"
    headers: Mapping[str, str] = {}


class HttpServer(socketserver.ThreadingTCPServer):
    """Answers GET on threads of its own, from its creation until `close`. `flag` is what gave the address."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = _MAX_CONNECTIONS

    def __init__(
        self,
        endpoint: Endpoint,
        flag: str,
        respond: Callable[[Request], Response],
        tls: Callable[[], ssl.SSLContext | None],
    ) -> None:
        if endpoint.is_unix:
            raise UsageError(f"{flag} cannot be a Unix socket", f"give {flag} HOST:PORT")
        self.address_family = socket.AF_INET6 if ":" in endpoint.host else socket.AF_INET
        self.respond = respond
        self.answering: set[threading.Thread] = set()
        self._tls = tls
        self._places = threading.Semaphore(_MAX_CONNECTIONS)
        try:
            super().__init__((endpoint.host, endpoint.port), _Handler)
        except OSError as error:
            raise OpprofdError(
                f"cannot listen on {endpoint}: {error.strerror}", f"choose another {flag} address"
            ) from None
        self.endpoint = endpoint._replace(port=self.server_address[1])
        threading.Thread(target=self.serve_forever, name="http", daemon=True).start()

    def close(self) -> None:
        """Answers that are on their way still get there."""
        self.shutdown()
        self.server_close()
        deadline_s = time.monotonic() + _TIMEOUT_S
        for thread in self.answering.copy():
            thread.join(deadline_s - time.monotonic())

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._places.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        """On the connection's own thread, so that a client that stalls in the handshake holds up no other."""
        try:
            request.settimeout(_TIMEOUT_S)
            tls = self._tls()
            with tls.wrap_socket(request, server_side=True) if tls else request as connection:
                super().finish_request(connection, client_address)
        except OSError:
            pass  # the client went away, or failed the handshake
        finally:
            self._places.release()


class _Handler(BaseHTTPRequestHandler):
    server: HttpServer

    def do_GET(self) -> None:
        self.server.answering.add(threading.current_thread())
        try:
            self._answer()
        finally:
            self.server.answering.remove(threading.current_thread())

    def _answer(self) -> None:
        connection = self.connection
        der = connection.getpeercert(binary_form=True) if isinstance(connection, ssl.SSLSocket) else None
        pem = ssl.DER_cert_to_PEM_cert(der).encode() if der else None
        path, _, query = self.path.partition("?")
        status, body, content_type, headers = self.server.respond(
            Request(path, dict(parse_qsl(query)), self.headers, pem)
        )
        if body and "gzip" in self.headers.get("Accept-Encoding", ""):
            body, headers = gzip.compress(body, 1), {**headers, "Content-Encoding": "gzip"}
        self.send_response(status)
        for name, value in {"Content-Type": content_type, "Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """A line for each request would drown the audit lines, and a query may hold a token."""
