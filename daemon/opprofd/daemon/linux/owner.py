"""Whose a process is, for the daemon's users."""

import os

from opprofd.analysis.window.jobs import NO_OWNER
from opprofd.daemon.linux import procfs


def real_user(pid: int) -> int | None:
    """Who started it, also if it is setuid."""
    return next(iter(procfs.read_status(pid).numbers("Uid")), None)


def owner_of(pid: int) -> int | None:
    """The user whose rights it has, and no more. None if it has ended, or is ending.

    The kernel gives root the /proc files of a process that is not dumpable: one that is setuid or setgid,
    has file capabilities, or has changed user and still holds the old one's memory.
    """
    try:
        file_owner = os.stat(procfs.path(pid, "status")).st_uid
    except OSError:
        return None
    status = procfs.read_status(pid)
    if not status.words("VmSize"):  # root also gets the files of a process that has given up its memory
        return None
    return file_owner if set(status.numbers("Uid")[:3]) == {file_owner} else NO_OWNER
