"""The HTTP server for /metrics, behind the same credentials and TLS as gRPC."""

from functools import partial
from http import HTTPStatus

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from opprofd.common.endpoints import Endpoint, parse_endpoint
from opprofd.common.errors import UnauthenticatedError
from opprofd.common.http_server import METRICS_TYPE, HttpServer, Request, Response
from opprofd.daemon.access.auth import Proof
from opprofd.daemon.access.caller import operator
from opprofd.daemon.access.security import Security
from opprofd.daemon.api.hub import Hub
from opprofd.daemon.api.metrics.exporter import Exporter
from opprofd.daemon.api.metrics.own import own_samples
from opprofd.daemon.node.node import Node
from opprofd.daemon.node.rules import RuleWatcher


def serve_metrics(
    address: str, open_to_all: bool, security: Security, node: Node, hub: Hub, rules: RuleWatcher
) -> Endpoint:
    """Returns the endpoint with its real port."""
    endpoint = parse_endpoint(address)
    if not open_to_all:
        security.require_safe(endpoint, "--metrics", ", or --metrics-open to accept that")

    exporter = Exporter(node.host, partial(own_samples, security, node, hub, rules))

    def respond(request: Request) -> Response:
        proof = Proof(request.headers.get("Authorization"), request.certificate_pem)
        try:
            caller = operator("anyone") if open_to_all else security.authenticator.identify(proof)
        except UnauthenticatedError:
            text = b"send the daemon's token\n"
            return Response(HTTPStatus.UNAUTHORIZED, text, headers={"WWW-Authenticate": "Bearer"})
        if request.path != "/metrics":
            return Response(HTTPStatus.NOT_FOUND, b"the metrics are at /metrics\n")
        may_see = None if caller.uid is None else partial(node.shows, caller)
        registry = CollectorRegistry()
        registry.register(exporter.visible_to(may_see))
        if may_see is None:
            ProcessCollector(registry=registry)
        return Response(HTTPStatus.OK, generate_latest(registry), METRICS_TYPE)

    server = HttpServer(endpoint, "--metrics", respond, lambda: None if open_to_all else security.http_tls)
    node.sinks.append(exporter.observe)
    return server.endpoint
