"""The commands put together, and the one place where an expected failure is printed."""

import importlib
import os
import sys
from collections.abc import Callable, Sequence

import click

from opprofd.cli.environment import quieten_grpc
from opprofd.cli.signatures import as_command
from opprofd.common.errors import OpprofdError, UsageError
from opprofd.common.text import printable

# In the order of --help. Each is a function of that name in a module of that name.
_COMMANDS = (
    *("attach", "diagnose", "run", "demo", "ps", "check", "dump"),
    *("report", "export", "diff", "jobs", "top", "trace", "detach", "credentials"),
)

# What other profilers call these.
_GUESSES = {
    "record": "`opprofd attach PID -o FILE` saves a recording",
    "profile": "`opprofd attach PID` profiles a running job, and `opprofd run -- COMMAND` starts one",
    "flamegraph": "`opprofd export -o report.html` writes a page with a flame graph",
}


class _Commands(click.Group):
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _GUESSES:
            raise UsageError(f"there is no command {cmd_name!r}", _GUESSES[cmd_name])
        return super().get_command(ctx, cmd_name)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # not sorted


def build_app(extra_commands: Sequence[Callable[..., None]] = ()) -> click.Group:
    app = _Commands(
        help="See which operators and lines take a running training job's time. Start with `opprofd demo`.",
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    click.version_option(package_name="opprofd", message="%(prog)s %(version)s")(app)
    functions = [getattr(importlib.import_module(f"opprofd.cli.commands.{name}"), name) for name in _COMMANDS]
    for function in (*functions, *extra_commands):
        app.add_command(as_command(function, allow_interspersed_args=function.__name__ != "run"))
    return app


def run_app(extra_commands: Sequence[Callable[..., None]] = ()) -> None:
    quieten_grpc()
    app = build_app(extra_commands)
    try:
        app(prog_name="opprofd")
    except OpprofdError as error:
        _fail(error.cause, error.remedy, 2 if isinstance(error, UsageError) else 1)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), "", 1)


def _fail(cause: str, remedy: str, code: int) -> None:
    for prefix, text in (("opprofd: ", cause), ("  -> ", remedy)):
        if text:
            print(prefix + "\n".join(map(printable, text.split("\n"))), file=sys.stderr)
    sys.exit(code)
