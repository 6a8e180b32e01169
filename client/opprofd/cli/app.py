"""The commands put together, and the one place where an expected failure is printed."""

import importlib
import os
import sys
from collections.abc import Callable, Sequence

import typer

from opprofd.analysis.errors import OpprofdError, UsageError
from opprofd.analysis.text import printable
from opprofd.cli.environment import quieten_grpc
from opprofd.cli.options import expand_groups

# In the order of --help. Each is a function of that name in a module of that name.
_COMMANDS = (
    *("attach", "diagnose", "run", "demo", "ps", "check", "dump"),
    *("report", "export", "diff", "top", "trace", "detach", "credentials"),
)


def run_app(extra_commands: Sequence[Callable[..., None]] = ()) -> None:
    quieten_grpc()
    app = typer.Typer(
        help="See which operators and lines take a running training job's time. Start with `opprofd demo`.",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,  # rich would double the time that --help takes
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    app.callback()(_global_options)
    for name in _COMMANDS:
        command = getattr(importlib.import_module(f"opprofd.cli.commands.{name}"), name)
        app.command(context_settings={"allow_interspersed_args": name != "run"})(expand_groups(command))
    for command in extra_commands:
        app.command()(expand_groups(command))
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


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"opprofd {version('opprofd')}")
        raise typer.Exit


def _global_options(
    version: bool = typer.Option(
        False, "--version", callback=_print_version, help="Show the version and exit."
    ),
) -> None:
    pass
