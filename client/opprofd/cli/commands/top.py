import contextlib
from dataclasses import replace
from typing import Annotated

from opprofd.cli.options import Connection, Duration, JobName, Jsonl, Reporting
from opprofd.cli.web import Web
from opprofd.common.errors import UsageError
from opprofd.common.flags import Option


def top(
    connection: Connection,
    reporting: Reporting,
    web: Web,
    job: JobName = None,
    duration: Duration = None,
    jsonl: Jsonl = False,
    tables_only: Annotated[
        bool, Option("--tables-only", help="Fetch only operators, phases and steps: for hundreds of ranks.")
    ] = False,
    metrics: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Serve each job's verdict to Prometheus there, with no screen."),
    ] = None,
    metrics_open: Annotated[
        bool, Option("--metrics-open", help="Serve --metrics to anyone, without a token or TLS.")
    ] = False,
) -> None:
    """Watch what one or many daemons are profiling. With --job, it ends when that job does."""
    from opprofd.analysis.window.parts import TABLES_ONLY
    from opprofd.cli.live.displays import open_display
    from opprofd.cli.live.profiling import read_flags
    from opprofd.cli.live.session import Interruptions, Session

    request = read_flags({"duration": duration}, reporting)
    if metrics_open and (metrics is None or (web.is_given and not web.is_wanted)):
        raise UsageError(
            "--metrics-open serves --metrics without a token or TLS",
            "drop it, or give it --metrics and no --serve-* flags",
        )
    with contextlib.ExitStack() as stack:
        interruptions = stack.enter_context(Interruptions().from_signals())
        if metrics is not None:
            from opprofd.cli.job_metrics.serve import job_metrics

            stack.enter_context(job_metrics(connection, job, metrics, metrics_open, web))
            if reporting == Reporting() and not (jsonl or tables_only or web.is_wanted):
                return interruptions.wait(request.settings.duration_ns)
            web = web if web.is_wanted else Web()  # the --serve-* flags have found their use
        fleet = stack.enter_context(connection.fleet(job))
        fleet.require_one_node()
        chosen = None if job is None else fleet.job(job, running=True)
        display = open_display(json=reporting.json, jsonl=jsonl, gather=True, top=reporting.top)
        with web.live_page(daemons=connection.as_typed()) as page:
            with Session(fleet, interruptions, replace(request, page=page)) as session, display as shown:
                session.follow_all(shown, TABLES_ONLY if tables_only else (), chosen)
            session.conclude(jsonl)
    if session.error:
        raise session.error
