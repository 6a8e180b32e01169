from typing import Annotated

from opprofd.cli import options
from opprofd.common.flags import Argument


def check(
    connection: options.Connection,
    pid: Annotated[
        int | None,
        Argument(metavar="[PID]", min=1, max=2**31 - 1, help="The job to check. Default: this host."),
    ] = None,
    json: options.Json = False,
) -> None:
    """Check what can be measured on a host or a job. For what cannot, it gives the remedy."""
    from opprofd.cli.output import print_json
    from opprofd.cli.views.checks import check_rows, print_checks
    from opprofd.cli.views.console import make_console

    with connection.client() as client:
        answer = client.check(pid)
    rows = check_rows(answer.items)
    if json:
        print_json({"host": answer.host, "pid": pid, "checks": rows})
    else:
        print_checks(rows, make_console())
