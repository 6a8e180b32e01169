"""Judges the jobs again and again, and answers scrapes meanwhile."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus
from pathlib import Path

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from opprofd.cli.job_metrics.board import Board
from opprofd.cli.job_metrics.rounds import Rounds
from opprofd.cli.job_metrics.series import HELP
from opprofd.cli.live.session import Interruptions
from opprofd.cli.options import Connection
from opprofd.cli.output import note
from opprofd.cli.serving import Serving
from opprofd.common.endpoints import parse_endpoint
from opprofd.common.errors import UsageError
from opprofd.common.http_server import METRICS_TYPE, HttpServer, Request, Response
from opprofd.common.metrics import MetricSample, SampleCollector, labels_of
from opprofd.common.units import SECOND

PERIOD_NS = 10 * SECOND
_POLL_S = 0.2


def serve_job_metrics(
    connection: Connection, job: str | None, address: str, is_open: bool, serving: Serving, duration_ns: int
) -> None:
    """Until it is interrupted, or for `duration_ns` unless that is 0. It outlasts any daemon's absence."""
    board, registry = Board(), CollectorRegistry()

    def respond(request: Request) -> Response:
        if request.path != "/metrics":
            return Response(HTTPStatus.NOT_FOUND, b"the metrics are at /metrics\n")
        return Response(HTTPStatus.OK, generate_latest(registry), METRICS_TYPE)

    with Interruptions().from_signals() as interruptions, connection.fleet(job) as fleet:
        if not is_open:
            # Whoever has the token that we send to the daemons may see all this anyway.
            tokens = serving.tokens() or list(filter(None, [connection.credentials().token]))
            server = serving.serve(address, "--metrics", tokens, respond)
        elif not serving.is_given:
            server = HttpServer(parse_endpoint(address), "--metrics", respond, lambda: None)
        else:
            raise UsageError(
                "--metrics-open serves without a token or TLS", "drop it, or the --serve-* flags"
            )
        with contextlib.closing(server):
            own = list(_certificate_samples(serving.serve_cert))
            registry.register(SampleCollector(HELP, lambda: [*own, *board.samples()]))
            ProcessCollector(registry=registry)
            note(f"metrics on {server.endpoint}")
            _repeat(Rounds(fleet, job or "", board).judge, interruptions, duration_ns or math.inf)


def _repeat(work: Callable[[], None], interruptions: Interruptions, duration_ns: float) -> None:
    due_ns = time.monotonic_ns()
    end_ns = due_ns + duration_ns
    while not interruptions.count and (began_ns := time.monotonic_ns()) < end_ns:
        if began_ns < due_ns:
            time.sleep(_POLL_S)
            continue
        cpu_ns = time.process_time_ns()
        work()
        # With very many jobs the rounds grow rarer, so that scrapes are still answered.
        due_ns = began_ns + max(PERIOD_NS, 2 * (time.process_time_ns() - cpu_ns))


def _certificate_samples(path: Path | None) -> Iterator[MetricSample]:
    from cryptography import x509

    if path:
        end = min(one.not_valid_after_utc for one in x509.load_pem_x509_certificates(path.read_bytes()))
        labels = labels_of(certificate="verdicts")
        yield MetricSample("certificate_expiry_timestamp_seconds", labels, end.timestamp())
