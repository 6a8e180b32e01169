from typing import Annotated

from opprofd.cli.options import Connection, JobName, Json
from opprofd.common.errors import NotFoundError
from opprofd.common.flags import Option


def trace(
    connection: Connection,
    job: JobName = None,
    steps: Annotated[
        int | None, Option("--trace-steps", metavar="N", help="Steps in the traced window.")
    ] = None,
    json: Json = False,
) -> None:
    """Take one traced window on all daemons at the same moment.

    To trace a job on this machine, use `opprofd attach PID --trace`.
    """
    from opprofd.cli.output import print_outcomes
    from opprofd.common.settings import check_trace_steps

    check_trace_steps(steps)
    with connection.fleet(job) as fleet:
        if not print_outcomes(fleet.trace(steps, job), "tracing", json):
            raise NotFoundError(
                "no job is being profiled", "first use `opprofd attach PID --background --address ADDR`"
            )
