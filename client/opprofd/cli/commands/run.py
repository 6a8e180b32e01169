from typing import Annotated

from typer import Argument, Exit

from opprofd.analysis.errors import OpprofdError
from opprofd.cli.options import ConfigFile, Reporting, Sampling, Tracing


def run(
    command: Annotated[list[str], Argument(metavar="-- COMMAND...", help="Such as: python train.py")],
    sampling: Sampling,
    tracing: Tracing,
    reporting: Reporting,
    config: ConfigFile = None,
) -> None:
    """Start a job and profile it. Its output, signals and exit code pass through."""
    from opprofd.cli.job import Job, hold_signals

    mask = hold_signals()
    import threading
    from contextlib import nullcontext

    from opprofd.cli.displays import Display
    from opprofd.cli.environment import environment_for_job
    from opprofd.cli.interruptions import Interruptions
    from opprofd.cli.output import note
    from opprofd.cli.profiling import profile_job, read_flags
    from opprofd.client import Client

    request = read_flags(sampling, tracing, reporting, config)
    interruptions, codes, session = Interruptions(), [], None
    with Client() as client:
        job = Job(
            command, environment_for_job(client, request.settings), mask, stdout_to_stderr=reporting.json
        )
        job.forward_signals(after_its_end=interruptions.add)

        def await_job() -> None:
            codes.append(job.wait())
            interruptions.add()  # children that it left behind are not waited for

        waiter = threading.Thread(target=await_job)
        waiter.start()
        try:
            session, error = profile_job(
                client,
                [job.pid],
                request,
                interruptions,
                lambda: nullcontext(Display()),
                wait_for_python=True,
            )
        except OpprofdError as failure:
            error = failure
    if error:
        note(
            "opprofd: the job ended before it could be profiled"
            if codes and not session
            else f"opprofd: {error}"
        )
    waiter.join()
    if session:
        session.conclude(request.reporting)
    elif reporting.json:
        from opprofd.analysis.report import build_report
        from opprofd.cli.output import print_json

        print_json(build_report([]))
    raise Exit(codes[0])
