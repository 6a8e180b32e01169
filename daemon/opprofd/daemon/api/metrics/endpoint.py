"""The HTTP server for /metrics, behind the same credentials and TLS as gRPC."""

import gzip
import socket
import socketserver
import ssl
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from opprofd.common.endpoints import Endpoint, parse_endpoint
from opprofd.common.errors import OpprofdError, UnauthenticatedError, UsageError
from opprofd.daemon.api.hub import Hub
from opprofd.daemon.api.listeners import Security
from opprofd.daemon.api.metrics.exporter import Exporter
from opprofd.daemon.node.node import Node

_MAX_CONNECTIONS = 32
_TIMEOUT_S = 10
_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, endpoint: Endpoint, registry: CollectorRegistry, security: Security | None) -> None:
        self.address_family = socket.AF_INET6 if ":" in endpoint.host else socket.AF_INET
        self.registry = registry
        self.security = security
        self._places = threading.Semaphore(_MAX_CONNECTIONS)
        super().__init__((endpoint.host, endpoint.port), _Handler)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._places.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        """On the connection's own thread, so that a client that stalls in the handshake holds up no other."""
        try:
            request.settimeout(_TIMEOUT_S)
            tls = self.security.http_tls if self.security else None
            with tls.wrap_socket(request, server_side=True) if tls else request as connection:
                super().finish_request(connection, client_address)
        except OSError:
            pass  # the client went away, or failed the handshake
        finally:
            self._places.release()


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def do_GET(self) -> None:
        if not self._is_known():
            self._reply(HTTPStatus.UNAUTHORIZED, b"send the daemon's token\n", {"WWW-Authenticate": "Bearer"})
        elif self.path.partition("?")[0] != "/metrics":
            self._reply(HTTPStatus.NOT_FOUND, b"the metrics are at /metrics\n", {})
        elif "gzip" in self.headers.get("Accept-Encoding", ""):
            compressed = gzip.compress(generate_latest(self.server.registry), 1)
            self._reply(HTTPStatus.OK, compressed, {"Content-Encoding": "gzip"})
        else:
            self._reply(HTTPStatus.OK, generate_latest(self.server.registry), {})

    def log_message(self, format: str, *args: Any) -> None:
        """A line for each scrape would drown the audit lines."""

    def _is_known(self) -> bool:
        if self.server.security is None:
            return True
        connection = self.connection
        der = connection.getpeercert(binary_form=True) if isinstance(connection, ssl.SSLSocket) else None
        pem = ssl.DER_cert_to_PEM_cert(der).encode() if der else None
        try:
            self.server.security.authenticator.identify(
                self.headers.get("Authorization"), pem, on_unix_socket=False
            )
        except UnauthenticatedError:
            return False
        return True

    def _reply(self, status: HTTPStatus, body: bytes, headers: dict[str, str]) -> None:
        self.send_response(status)
        self.send_header("Content-Type", _CONTENT_TYPE)
        self.send_header("Content-Length", str(len(body)))
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


def serve_metrics(address: str, open_to_all: bool, security: Security, node: Node, hub: Hub) -> Endpoint:
    """Returns the endpoint with its real port."""
    endpoint = parse_endpoint(address)
    if endpoint.is_unix:
        raise UsageError("Prometheus cannot scrape a Unix socket", "give --metrics HOST:PORT")
    if not open_to_all:
        security.require_safe(endpoint, "--metrics", ", or --metrics-open to accept that")

    def own_figures() -> dict[str, float]:
        return {
            "attachments": len(node.entries()),
            "subscribers": hub.subscribers,
            "cpu_budget_ratio": node.budget.cores,
            "stream_dropped_windows_total": hub.dropped_windows,
            "history_lost_windows_total": node.storage.lost_windows,
            "history_healthy": node.storage.problem is None,
        }

    exporter, registry = Exporter(node.host, own_figures), CollectorRegistry()
    registry.register(exporter)
    ProcessCollector(registry=registry)
    try:
        server = _Server(endpoint, registry, None if open_to_all else security)
    except OSError as error:
        raise OpprofdError(
            f"cannot listen on {endpoint}: {error.strerror}", "choose another --metrics address"
        ) from None
    node.sinks.append(exporter.observe)
    threading.Thread(target=server.serve_forever, args=(60,), name="metrics", daemon=True).start()
    return endpoint._replace(port=server.server_address[1])
