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
    from opprofd.cli.views.checks import as_json, print_checks

    with connection.client() as client:
        answer = client.check(pid)
    if json:
        print_json({"host": answer.host, "pid": pid, "checks": list(map(as_json, answer.items))})
    else:
        print_checks(answer.items)
