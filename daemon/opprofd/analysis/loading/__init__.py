"""From file names on a command line to a Profile."""

import os
import stat
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from opprofd.analysis.loading.checks import check_found, the_job
from opprofd.analysis.loading.times import time_range
from opprofd.analysis.profile import Arguments, InMemory, Profile, ProfilePart
from opprofd.analysis.recording import Recording, latest
from opprofd.analysis.recording.attachments import attachments_in
from opprofd.analysis.recording.excerpt import Excerpt, Seen
from opprofd.analysis.recording.opening import is_sqlite
from opprofd.analysis.recording.reader import StreamKey
from opprofd.analysis.recording.schema import SUFFIX
from opprofd.analysis.recording.writer import describe_loss
from opprofd.analysis.steps.attachment_summary import by_key, joined
from opprofd.common.errors import NotFoundError, OpprofdError

if TYPE_CHECKING:
    from opprofd.analysis.profile.trace_file import TraceFile

_IN_FOLDERS = (SUFFIX, ".json", ".json.gz")
_WHAT_WE_READ = f"give a {SUFFIX} recording, or a Chrome trace from the PyTorch or Paddle profiler"


class _Input(NamedTuple):
    label: str
    path: Path


def load(
    files: Sequence[str | Path],
    since: str | int | None = None,
    until: str | int | None = None,
    ranks: Collection[int] = (),
    job: str | None = None,
) -> Profile:
    """A file may be `label=path` or a folder; with none, the latest recording is read.

    The times are as --since and --until take them, or Unix nanoseconds. With a `job`, offsets count from its ends.
    """
    inputs = _inputs(files)
    name = ", ".join(str(path) for _, path in inputs) if len(inputs) <= 3 else f"{len(inputs)} files"
    opened = [(label, file) for label, path in inputs for file in _open(path)]
    spans = [span for _, file in opened if (span := file.span())]
    if not spans:
        raise OpprofdError(f"{name} holds no windows", "if it is still being written, try again in a moment")
    chosen: set[tuple[str, str]] | None = None
    if job is not None:
        recordings = [file for _, file in opened if isinstance(file, Recording)]
        jobs = by_key(joined(one for file in recordings for one in attachments_in(file)))
        attachments = jobs[key := the_job(job, jobs, name)]
        chosen = {(one.host, one.attachment_ids[0]) for one in attachments}
        spans = [(one.start_unix_ns, one.end_unix_ns) for one in attachments]
        name = f"job {key.id} in {name}"
    span = min(start for start, _ in spans), max(end for _, end in spans)
    start, end = time_range(since, until, span)

    def is_wanted(stream: StreamKey) -> bool:
        return chosen is None or (stream.host, stream.attachment_id) in chosen

    parts: list[tuple[str, ProfilePart]] = []
    notes, known_ranks = [], set()
    seen: dict[str, Seen] = {}
    owners: dict[object, object] = {}
    for label, file in opened:
        if isinstance(file, Recording):
            excerpt = Excerpt(file, start, end, ranks, seen.setdefault(label, {}), is_wanted)
            known_ranks |= excerpt.ranks
            parts += [(label, excerpt)] if excerpt else []
            if lost := file.counters():
                notes.append(f"{file.path} has a gap, as it could not be written: {describe_loss(lost)}")
        elif job is not None:
            notes.append("trace files do not say whose job they are, so --job leaves them out")
        else:
            known_ranks |= {file.rank} if file.rank is not None else set()
            if (not ranks or file.rank in ranks) and (capture := file.capture(start, end, label, owners)):
                parts.append((label, InMemory([capture[0]], [capture])))
    notes += check_found(name, bool(parts), (start, end), span, ranks, known_ranks)
    profile = Profile(parts, name, list(dict.fromkeys(notes)))
    typed = [f"{label}={path}" if label else str(path) for label, path in inputs]
    profile.arguments = Arguments(typed if len(typed) <= 3 else list(map(str, files)), job, ranks)
    return profile


def _inputs(files: Sequence[str | Path]) -> list[_Input]:
    """A file that is named twice is read once."""
    found: dict[tuple[str, str], _Input] = {}
    for label, path in [entry for file in files for entry in _labelled(str(file))] or [_Input("", latest())]:
        for file in _files_at(path):
            found.setdefault((label, os.path.realpath(file)), _Input(label, file))
    return list(found.values())


def _labelled(argument: str) -> list[_Input]:
    """`a=x,b=y` names two files, unless a file has that very name."""
    if os.path.lexists(argument) or "=" not in argument:
        return [_Input("", Path(argument))]
    label, _, path = argument.partition("=")
    if not os.path.lexists(path) and "," in path and all("=" in part for part in argument.split(",")):
        return [entry for part in argument.split(",") for entry in _labelled(part)]
    if os.sep in label or not path:
        return [_Input("", Path(argument))]
    return [_Input(label, Path(os.path.expanduser(path)))]


def _files_at(path: Path) -> list[Path]:
    if not os.path.isdir(path):
        return [path]
    # A daemon's state folder also holds JSON that is no trace.
    for folder, suffixes in ((path / "history", (SUFFIX,)), (path, _IN_FOLDERS)):
        if files := sorted(f for f in folder.glob("*") if f.name.endswith(suffixes) and f.is_file()):
            return files
    raise NotFoundError(f"there is no recording or trace file in {path}", _WHAT_WE_READ)


def _open(path: Path) -> "Sequence[Recording | TraceFile]":
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise OpprofdError(f"{path} is not a regular file", "save it to a file first")
        if not status.st_size:
            raise OpprofdError(f"{path} is empty", _WHAT_WE_READ)
        if is_sqlite(path):
            return [Recording(path)]
        # These need numpy.
        from opprofd.analysis.profile.trace_file import open_trace
        from opprofd.analysis.traces import is_trace

        if not is_trace(path):
            raise OpprofdError(f"{path} is neither a recording nor a trace file", _WHAT_WE_READ)
        return open_trace(path)
    except FileNotFoundError:
        raise NotFoundError(f"{path} does not exist", _WHAT_WE_READ) from None
    except PermissionError:
        raise OpprofdError(
            f"you may not read {path}", "a recording is private to its owner, who can share it with chmod"
        ) from None
