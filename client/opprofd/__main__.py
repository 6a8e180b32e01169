"""The entry point, and the only module that knows both the command line and the daemon.

Whatever takes time to import is imported in `main`, where Ctrl-C prints no traceback.
"""

import os
import sys

_INTERRUPTED = 130


def main() -> None:
    try:
        _handle_ctrl_c()
        _fill_closed_streams()
        from opprofd.cli.app import run_app
        from opprofd.daemon.command import serve

        run_app(extra_commands=[serve])
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)


def _handle_ctrl_c() -> None:
    import signal

    def leave(*_: object) -> None:
        os._exit(_INTERRUPTED)

    def interrupt(*_: object) -> None:
        # An extension that is being imported makes another error of it, and a finalizer prints and drops it.
        sys.excepthook = sys.unraisablehook = leave
        raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, interrupt)


def _fill_closed_streams() -> None:
    """Or a recording would get the number and our messages with it. An exec closes them again, for a job."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115 - for the life of the process


if __name__ == "__main__":
    main()
