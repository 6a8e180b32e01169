from typing import Annotated

from opprofd.cli.options import Reporting, SettingFlags
from opprofd.common.flags import Option


def demo(
    flags: SettingFlags,
    reporting: Reporting,
    duration: Annotated[
        str, Option("--duration", "-d", metavar="TIME", help="Profile for this long.")
    ] = "10s",
) -> None:
    """Profile a small built-in training job. It uses PyTorch if that is installed, or else NumPy."""
    from opprofd.cli.environment import environment_for_job
    from opprofd.cli.live.displays import open_display
    from opprofd.cli.live.profiling import profile_job, read_flags
    from opprofd.cli.live.session import Interruptions
    from opprofd.cli.output import note
    from opprofd.client import Client
    from opprofd.demo import training_job

    request = read_flags({**flags, "duration": duration}, reporting)
    with Interruptions().from_signals() as interruptions, Client() as client:
        with training_job(environment_for_job(client, request.settings), note) as pid:
            session = profile_job(client, [pid], request, interruptions, open_display(json=reporting.json))
        session.conclude()
    if session.error:
        raise session.error
    note("next: `opprofd ps` lists your own jobs, and `opprofd attach PID` profiles one")
