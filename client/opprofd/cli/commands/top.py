from typing import Annotated

from opprofd.cli.options import Connection, Duration, Jsonl, Reporting
from opprofd.common.flags import Option


def top(
    connection: Connection,
    reporting: Reporting,
    duration: Duration = None,
    jsonl: Jsonl = False,
    tables_only: Annotated[
        bool, Option("--tables-only", help="Fetch only operators, phases and steps: for hundreds of ranks.")
    ] = False,
) -> None:
    """Watch what one or many daemons are profiling, as one job."""
    from opprofd.analysis.recording import RecordingWriter
    from opprofd.analysis.window.parts import TABLES_ONLY
    from opprofd.cli.live.displays import open_display
    from opprofd.cli.live.interruptions import Interruptions
    from opprofd.cli.live.profiling import check_output
    from opprofd.cli.live.session import Session
    from opprofd.client import Fleet
    from opprofd.common.units import SECOND, parse_duration

    duration_s = None if duration is None else parse_duration(duration, "--duration") / SECOND
    check_output(reporting.output, reporting.force)
    with Interruptions().from_signals() as interruptions, Fleet(connection.clients()) as fleet:
        fleet.require_one_node()
        recording = RecordingWriter(reporting.output, reporting.force) if reporting.output else None
        session = Session(fleet, interruptions, recording)
        try:
            with open_display(json=reporting.json, jsonl=jsonl, gather=True, top=reporting.top) as display:
                session.follow_all(display, duration_s, TABLES_ONLY if tables_only else ())
        finally:
            session.close()
        session.conclude(reporting, jsonl)
