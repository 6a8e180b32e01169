from typing import TYPE_CHECKING, Annotated

from opprofd.cli import options
from opprofd.common.flags import Argument, Option

if TYPE_CHECKING:
    from opprofd.analysis.report.dump import Dump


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
    json: options.Json = False,
) -> None:
    """Show every thread's stack now, for the whole job. Identical stacks are grouped."""
    from opprofd.cli.output import print_json
    from opprofd.cli.views.console import make_console
    from opprofd.cli.views.dump import print_dump
    from opprofd.common.errors import NotFoundError, OpprofdError

    document = _dump_fleet(connection) if pid is None else _dump_job(connection, pid, no_children)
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


def _dump_job(connection: options.Connection, pid: int, no_children: bool) -> "Dump":
    from opprofd.analysis.report.dump import group_dumps

    with connection.client() as client:
        return group_dumps([client.dump(pid, no_children)])


def _dump_fleet(connection: options.Connection) -> "Dump":
    from opprofd.analysis.report.dump import group_dumps
    from opprofd.client.fleet import Fleet
    from opprofd.common.errors import OpprofdError, UsageError

    if not connection.addresses():
        raise UsageError("no job was named", "give a PID from `opprofd ps`, or a daemon's --address")
    with Fleet(connection.clients()) as fleet:
        answers = fleet.dump()
    return group_dumps(
        [answer for answer in answers.values() if not isinstance(answer, OpprofdError)],
        {address: answer for address, answer in answers.items() if isinstance(answer, OpprofdError)},
    )
