"""From py-spy's message, which seldom names it, to the real cause of a failure."""

import re

from opprofd.common.errors import NotFoundError, OpprofdError
from opprofd.daemon.linux import procfs
from opprofd.daemon.targets import permissions
from opprofd.daemon.targets.runtime import read_runtime
from opprofd.daemon.targets.target import Target

_DELETED_INTERPRETER = re.compile(rb"/(?:libpython|bin/python)[^/\n]* \(deleted\)$", re.MULTILINE)
_UNREADABLE_STACKS = ("Failed to find a python interpreter", "recursion depth", "Failed to get stack traces")
_MOST_QUOTED_CHARS = 200


def explain(target: Target, printed: bytes, command: str = "attach") -> OpprofdError:
    message = printed.decode(errors="replace")
    if not target.alive():
        return NotFoundError("the process has ended")
    if (
        "Permission Denied" in message
        or "os error 13" in message
        or not permissions.may_read_memory(target.pid)
    ):
        return permissions.denial(target.pid, command)
    runtime = read_runtime(target.pid)
    if runtime is None:
        return NotFoundError("the process does not run Python")
    maps = procfs.read(target.pid, "maps")
    if "valid UTF-8" in message:
        return OpprofdError(
            "the job has mapped a file whose path is not UTF-8, which py-spy cannot get past",
            f"rename the file: {_first_undecodable_path(maps)}",
        )
    if _DELETED_INTERPRETER.search(maps):
        return OpprofdError(
            "the job's Python was deleted or replaced on disk after it started",
            "restart the job, and do not change its environment while it runs",
        )
    if runtime.python_version == "3.13t":
        return OpprofdError("py-spy cannot read free-threaded Python 3.13", "use Python 3.14t")
    if "Unsupported version" in message:
        return OpprofdError(
            f"py-spy does not know Python {runtime.python_version}", "pip install --upgrade py-spy"
        )
    if any(text in message for text in _UNREADABLE_STACKS):
        return OpprofdError(
            "py-spy got no whole stack: the job has a deep one that changes faster than it can be read, "
            "or over 4,096 frames or threads, or Python is starting or ending",
            "sampling resumes by itself once that is over",
        )
    first_line = message.strip().partition("\n")[0].removeprefix("Error: ")[:_MOST_QUOTED_CHARS]
    # A reason keys a row, so it must not vary with an address.
    return OpprofdError(f"py-spy failed: {re.sub('0x[0-9a-f]+', '0x…', first_line) or 'it gave no answer'}")


def _first_undecodable_path(maps: bytes) -> str:
    for line in maps.split(b"\n"):
        if line.decode(errors="ignore").encode() != line:
            return line[line.find(b"/") :].decode(errors="backslashreplace")
    return "it is no longer mapped"
