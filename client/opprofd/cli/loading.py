"""From a command's files, or else the daemons' history, to a Profile."""

import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from opprofd.cli.options import Connection, job_name
from opprofd.cli.output import note, warn
from opprofd.common.errors import UsageError
from opprofd.common.settings import parse_ranks

if TYPE_CHECKING:
    from opprofd.analysis.profile import Profile

_QUIET_S = 1.0
_TERMINAL_PERIOD_S, _LOG_PERIOD_S = 0.2, 5.0


def load_profile(
    files: Sequence[str] | None,
    connection: Connection,
    job: str | None,
    since: str | None,
    until: str | None,
    rank: str | None,
) -> "Profile":
    """With no file, and no daemon or job named on the command line, the latest recording."""
    if files and names_daemons(connection):
        raise UsageError("give either files or daemons", "leave out the files to read the daemons' history")
    if not files and (job is not None or names_daemons(connection)):
        return load_history(connection, job, since, until, rank)
    return load_files(files, since, until, rank, job)


def names_daemons(connection: Connection) -> bool:
    """OPPROFD_ADDRESS does not count: those who have it set still mean their latest recording."""
    source = click.get_current_context().get_parameter_source("address")
    return source is click.core.ParameterSource.COMMANDLINE or connection.hosts_file is not None


def load_files(
    files: Sequence[str] | None,
    since: str | None,
    until: str | None,
    rank: str | None,
    job: str | None = None,
) -> "Profile":
    from opprofd.analysis.loading import load

    return _with_notes_told(load(files or [], since, until, _ranks(rank), job_name(job)))


def load_history(
    connection: Connection, job: str | None, since: str | None, until: str | None, rank: str | None
) -> "Profile":
    """The connections stay open until the command ends, since an export reads more."""
    from opprofd.analysis.profile import Arguments
    from opprofd.client.history import read_history

    ranks, job = _ranks(rank), job_name(job)
    fleet = click.get_current_context().with_resource(connection.fleet(job))
    profile = read_history(fleet, job, since, until, ranks, ProgressLine())
    profile.arguments = Arguments(connection.as_typed(), job, ranks)
    return _with_notes_told(profile)


class ProgressLine:
    """Silent for a short read. A terminal's line is rewritten and at last wiped, and a log gets one now and then."""

    def __init__(self) -> None:
        self._on_terminal = sys.stderr.isatty()
        self._due_s: float | None = None
        self._is_shown = False

    def __call__(self, what: str, share: float) -> None:
        now_s = time.monotonic()
        if share >= 1:
            self._due_s = None
            if self._is_shown:
                self._show("")
        elif self._due_s is None:
            self._due_s = now_s + _QUIET_S
        elif now_s >= self._due_s:
            self._due_s = now_s + (_TERMINAL_PERIOD_S if self._on_terminal else _LOG_PERIOD_S)
            (self._show if self._on_terminal else note)(f"reading {what}: {int(share * 100)}%")

    def _show(self, text: str) -> None:
        self._is_shown = bool(text)
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)


def _ranks(rank: str | None) -> Sequence[int]:
    return () if rank is None else parse_ranks(rank)


def _with_notes_told(profile: "Profile") -> "Profile":
    for text in profile.notes:
        warn(text)
    return profile
