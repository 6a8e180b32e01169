"""Saying why a time range, a rank or a job that was asked for is not there."""

from collections.abc import Collection

from opprofd.analysis.loading.times import Span, local_time
from opprofd.analysis.recording.reader import EARLIEST, LATEST
from opprofd.analysis.window.jobs import JobKey, jobs_called
from opprofd.common.errors import NotFoundError, UsageError
from opprofd.common.units import MS, format_ms

_MOST_LISTED = 8


def check_found(
    name: str, found: bool, period: Span, span: Span, ranks: Collection[int], known_ranks: Collection[int]
) -> list[str]:
    """Raises unless something was `found` in `period`. Returns a note on the ranks that are missing."""
    missing = sorted(set(ranks) - set(known_ranks))
    if missing and not found and (known_ranks or period == (EARLIEST, LATEST)):
        raise NotFoundError(f"{name} has no rank {_listed(missing)}", _present(known_ranks))
    if not found:
        covers = f"{local_time(span[0])} to {local_time(span[1])} ({format_ms((span[1] - span[0]) / MS)})"
        raise NotFoundError(f"nothing in {name} falls in that time range", f"it runs from {covers}")
    return [f"{name} has no rank {_listed(missing)}; {_present(known_ranks)}"] if missing else []


def the_job(job: str, keys: Collection[JobKey], name: str) -> JobKey:
    """The one of `keys` that `job` means. They are those of the files that `name` stands for."""
    named = jobs_called(job, keys)
    if len(named) > 1:
        names = ", ".join(key.full_name for key in named)
        raise UsageError(f"{len(named)} jobs in {name} are called {job}", f"give one of {names}")
    if not named:
        ids = sorted({key.id for key in keys if key.id})
        some = ", ".join(ids[:_MOST_LISTED]) + f" and {len(ids) - _MOST_LISTED} more" * (
            len(ids) > _MOST_LISTED
        )
        raise NotFoundError(f"{name} has no job {job!r}", f"it has {some}" if ids else "leave out --job")
    return named[0]


def _present(ranks: Collection[int]) -> str:
    return f"it has rank {_listed(ranks)}" if ranks else "its processes have no ranks"


def _listed(ranks: Collection[int]) -> str:
    ordered = sorted(ranks)
    return ", ".join(map(str, ordered)) if len(ordered) <= _MOST_LISTED else f"{ordered[0]} to {ordered[-1]}"
