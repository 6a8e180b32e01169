"""Judges the jobs again and again, and answers scrapes meanwhile."""

import contextlib
import threading
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from opprofd.cli.job_metrics.board import Board
from opprofd.cli.job_metrics.rounds import Rounds
from opprofd.cli.job_metrics.series import HELP
from opprofd.cli.options import Connection
from opprofd.cli.output import note
from opprofd.cli.serving import Serving
from opprofd.common.endpoints import parse_endpoint
from opprofd.common.http_server import METRICS_TYPE, HttpServer, Request, Response
from opprofd.common.metrics import MetricSample, SampleCollector, labels_of


@contextlib.contextmanager
def job_metrics(
    connection: Connection, job: str | None, address: str, is_open: bool, serving: Serving
) -> Iterator[None]:
    """Serves them for as long as it is entered, whether or not any daemon answers."""
    board, registry, stop = Board(), CollectorRegistry(), threading.Event()

    def respond(request: Request) -> Response:
        if request.path != "/metrics":
            return Response(HTTPStatus.NOT_FOUND, b"the metrics are at /metrics\n")
        return Response(HTTPStatus.OK, generate_latest(registry), METRICS_TYPE)

    with connection.fleet(job) as fleet:
        if not is_open:
            # Whoever has the token that we send to the daemons may see all this anyway.
            tokens = serving.tokens() or list(filter(None, [connection.credentials().token]))
            server = serving.serve(address, "--metrics", tokens, respond)
        else:
            server = HttpServer(parse_endpoint(address), "--metrics", respond, lambda: None)
        with contextlib.closing(server):
            own = [] if is_open else list(_certificate_samples(serving.serve_cert))
            registry.register(SampleCollector(HELP, lambda: [*own, *board.samples()]))
            ProcessCollector(registry=registry)
            note(f"metrics on {server.endpoint}")
            rounds = Rounds(fleet, job or "", board, stop)
            threading.Thread(target=rounds.run, name="verdicts", daemon=True).start()
            try:
                yield
            finally:
                stop.set()


def _certificate_samples(path: Path | None) -> Iterator[MetricSample]:
    from cryptography import x509

    if path:
        end = min(one.not_valid_after_utc for one in x509.load_pem_x509_certificates(path.read_bytes()))
        labels = labels_of(certificate="verdicts")
        yield MetricSample("certificate_expiry_timestamp_seconds", labels, end.timestamp())
