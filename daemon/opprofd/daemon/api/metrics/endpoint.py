"""The HTTP server for /metrics, behind the same credentials and TLS as gRPC."""

from http import HTTPStatus

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from opprofd.common.endpoints import Endpoint, parse_endpoint
from opprofd.common.errors import UnauthenticatedError, UsageError
from opprofd.common.http_server import METRICS_TYPE, HttpServer, Request, Response
from opprofd.daemon.access.auth import Proof
from opprofd.daemon.access.caller import operator
from opprofd.daemon.access.security import Security
from opprofd.daemon.api.hub import Hub
from opprofd.daemon.api.metrics.exporter import Exporter
from opprofd.daemon.node.node import Node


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

    def respond(request: Request) -> Response:
        proof = Proof(request.headers.get("Authorization"), request.certificate_pem)
        try:
            caller = operator("anyone") if open_to_all else security.authenticator.identify(proof)
        except UnauthenticatedError:
            text = b"send the daemon's token\n"
            return Response(HTTPStatus.UNAUTHORIZED, text, headers={"WWW-Authenticate": "Bearer"})
        if caller.uid is not None:
            return Response(HTTPStatus.FORBIDDEN, b"these metrics are for the daemon's operator\n")
        if request.path != "/metrics":
            return Response(HTTPStatus.NOT_FOUND, b"the metrics are at /metrics\n")
        return Response(HTTPStatus.OK, generate_latest(registry), METRICS_TYPE)

    server = HttpServer(endpoint, "--metrics", respond, lambda: None if open_to_all else security.http_tls)
    node.sinks.append(exporter.observe)
    return server.endpoint
