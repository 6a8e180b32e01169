import sys
from typing import TYPE_CHECKING, Annotated

from opprofd.cli.options import ConfigFile, Reporting, SettingFlags
from opprofd.cli.web import Web
from opprofd.common.errors import OpprofdError
from opprofd.common.flags import Argument

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

    from opprofd.cli.live.session import Request


def run(
    command: Annotated[
        list[str], Argument(metavar="-- COMMAND...", help="The job, such as: python train.py")
    ],
    flags: SettingFlags,
    reporting: Reporting,
    web: Web,
    config: ConfigFile = None,
) -> None:
    """Start a job and profile it. Its output, signals and exit code pass through.

    The summary is printed when the job ends. A recording is saved in the state folder unless -o names a file.
    """
    if sys.platform != "linux":
        raise OpprofdError("processes can be profiled only on Linux", "run the job there")
    from opprofd.cli.job import run_job

    run_job(command, lambda parent: _profile(parent, flags, reporting, web, config), reporting.json)


def _profile(
    parent: "Connection", flags: SettingFlags, reporting: Reporting, web: Web, config: ConfigFile
) -> None:
    """In a process of its own. See cli/job.py."""
    from contextlib import ExitStack
    from dataclasses import replace

    from opprofd.cli.live.profiling import read_flags

    with ExitStack() as cleanup:
        try:
            request = replace(
                read_flags(flags, reporting, config), page=cleanup.enter_context(web.live_page())
            )
        except OpprofdError as refusal:
            return parent.send(refusal)
        _follow(parent, request)


def _follow(parent: "Connection", request: "Request") -> None:
    import threading
    from contextlib import nullcontext, suppress

    from opprofd.analysis.report import build_report
    from opprofd.cli.environment import environment_for_job
    from opprofd.cli.live.displays import Display
    from opprofd.cli.live.profiling import profile_job
    from opprofd.cli.live.session import Interruptions
    from opprofd.cli.output import print_json, warn
    from opprofd.client import Client

    interruptions, job_ended, session = Interruptions(), threading.Event(), None

    def count_requests_to_stop() -> None:
        for _ in range(2):
            with suppress(EOFError, OSError):  # the parent was killed
                parent.recv()
            interruptions.add()
            job_ended.set()

    with Client() as client:
        parent.send(environment_for_job(client, request.settings))
        pid = parent.recv()
        threading.Thread(target=count_requests_to_stop, daemon=True).start()
        try:
            display = nullcontext(Display())
            session = profile_job(client, [pid], request, interruptions, display, wait_for_python=True)
            error = session.error
        except OpprofdError as failure:
            error = failure
    if error:
        too_late = interruptions.count and not session
        warn("the job ended before it could be profiled" if too_late else error)
    if request.page:
        request.page.serve_until(job_ended)
    job_ended.wait()  # the summary follows the job's own output
    if session:
        session.conclude()
    elif request.reporting.json:
        print_json(build_report([]))
