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
    from opprofd.analysis.window.parts import TABLES_ONLY
    from opprofd.cli.live.displays import open_display
    from opprofd.cli.live.profiling import read_flags
    from opprofd.cli.live.session import Interruptions, Session

    request = read_flags({"duration": duration}, reporting)
    with Interruptions().from_signals() as interruptions, connection.fleet() as fleet:
        fleet.require_one_node()
        display = open_display(json=reporting.json, jsonl=jsonl, gather=True, top=reporting.top)
        with Session(fleet, interruptions, request) as session, display as shown:
            session.follow_all(shown, TABLES_ONLY if tables_only else ())
        session.conclude(jsonl)
