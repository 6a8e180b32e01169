from typing import Annotated

from opprofd.cli import options
from opprofd.common.flags import Argument, Option


def dump(
    connection: options.Connection,
    pid: Annotated[
        int | None,
        Argument(
            metavar="[PID]",
            min=1,
            max=2**31 - 1,
            help="A job. With --address, the default is every job that is being profiled.",
        ),
    ] = None,
    no_children: Annotated[
        bool, Option("--no-children", help="Leave out the process's descendants.")
    ] = False,
    job: options.JobName = None,
    json: options.Json = False,
) -> None:
    """Show every thread's stack now, for the whole job. Identical stacks are grouped."""
    from opprofd.analysis.report.dump import group_dumps
    from opprofd.cli.output import print_json
    from opprofd.cli.views.console import make_console
    from opprofd.cli.views.dump import print_dump
    from opprofd.common.errors import NotFoundError, OpprofdError, UsageError

    if pid is not None and job is not None:
        raise UsageError("give either a PID or --job", "--job takes the job's processes on all of its nodes")
    if pid is not None:
        with connection.client() as client:
            document = group_dumps([client.dump(pid, no_children)])
    elif job is not None or connection.addresses():
        with connection.fleet(job) as fleet:
            answers = fleet.dump(job)
        document = group_dumps(
            [answer for answer in answers.values() if not isinstance(answer, OpprofdError)],
            {address: answer for address, answer in answers.items() if isinstance(answer, OpprofdError)},
        )
    else:
        raise UsageError("no job was named", "give a PID from `opprofd ps`, a daemon's --address, or --job")
    if not document.groups:
        for node in document.failed_nodes:
            raise OpprofdError(node.error, node.remedy or "")
        for process in document.processes:
            raise OpprofdError(process.error or "the job has no Python thread", process.remedy or "")
        raise NotFoundError("no job is being profiled there", "give a PID")
    if json:
        print_json(document)
    else:
        print_dump(document, make_console())
