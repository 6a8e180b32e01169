from dataclasses import replace
from typing import Annotated

from opprofd.cli.options import ConfigFile, Connection, Jsonl, Reporting, SettingFlags
from opprofd.cli.web import Web
from opprofd.common.errors import UsageError
from opprofd.common.flags import Argument, Option


def attach(
    pids: Annotated[
        list[int], Argument(metavar="PID...", min=1, max=2**22, help="Training processes, or their launcher.")
    ],
    flags: SettingFlags,
    reporting: Reporting,
    connection: Connection,
    web: Web,
    config: ConfigFile = None,
    jsonl: Jsonl = False,
    background: Annotated[
        bool, Option("--background", help="Print the attachment's id and exit; the daemon profiles on.")
    ] = False,
) -> None:
    """Profile running processes and their Python descendants.

    It goes on until Ctrl-C, --duration or the job's end, then prints a summary. A recording is saved in the
    state folder unless -o names a file. Without --address, a private daemon runs as long as the command.
    """
    if background and not connection.addresses():
        raise UsageError(
            "--background needs a daemon that stays", "start `opprofd serve`, and give its --address"
        )
    if background and (reporting.output or jsonl or web.is_wanted):
        raise UsageError(
            "with --background no client stays to write or serve anything",
            "use that flag with `opprofd top --address ADDR`",
        )
    with connection.client() as client:  # first, so that a private daemon starts while the rest is imported
        from opprofd.cli.live.displays import open_display
        from opprofd.cli.live.profiling import profile_job, read_flags
        from opprofd.cli.live.session import Interruptions
        from opprofd.cli.output import print_json

        request = read_flags(flags, reporting, config)
        if background:
            attachment_id = client.attach(pids, request.settings).id
            print_json({"id": attachment_id}) if reporting.json else print(attachment_id)
            return
        with Interruptions().from_signals() as interruptions, web.live_page() as page:
            display = open_display(json=reporting.json, jsonl=jsonl, top=reporting.top)
            session = profile_job(client, pids, replace(request, page=page), interruptions, display)
            session.conclude(jsonl)
    if session.error:
        raise session.error
