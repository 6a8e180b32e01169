from typing import Annotated

from opprofd.cli.options import Connection, JobName, Json
from opprofd.common.errors import NotFoundError, UsageError
from opprofd.common.flags import Argument, Option


def detach(
    connection: Connection,
    ids: Annotated[
        list[str] | None,
        Argument(metavar="[ID]...", help="Attachment ids, as `attach --background` prints them."),
    ] = None,
    all_: Annotated[bool, Option("--all", help="End every attachment of the daemons.")] = False,
    job: JobName = None,
    json: Json = False,
) -> None:
    """End attachments on daemons, and leave the jobs running."""
    from opprofd.cli.output import print_outcomes
    from opprofd.client.fleet import RemoteNode

    if bool(ids) == (all_ or job is not None):
        raise UsageError("say what to detach", "give attachment ids, or --job, or --all")

    def detach_own(node: RemoteNode) -> list[str]:
        own = [attachment.id for attachment in node.client.attachments() if attachment.id in (ids or ())]
        return node.client.detach(*own) if own else []

    with connection.fleet(job) as fleet:
        if ids:
            outcomes = fleet.each(detach_own)
        elif job is None:
            outcomes = fleet.detach_all()
        else:
            outcomes = fleet.detach(job)
        detached = print_outcomes(outcomes, "detached", json)
    if missing := [name for name in ids or () if name not in detached]:
        raise NotFoundError(
            f"there is no attachment {', '.join(missing)}", "`opprofd ps --address ADDR` lists them"
        )
