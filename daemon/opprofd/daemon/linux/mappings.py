"""The executable mappings of a process, and opening the very files that they map.

A path in the job may name another file than it does here, or may since have become a symlink or a FIFO. So no
symlink is followed, and nothing is opened for reading until it is known to be the mapped file.
"""

import contextlib
import os
import re
import stat
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from opprofd.daemon.linux import procfs

_EXECUTABLE = re.compile(rb"^(\w+)-(\w+) ..x. (\w+) (\w+):(\w+) (\d+) *(.*)$", re.MULTILINE)


class CodeMapping(NamedTuple):
    start: int
    end: int
    offset: int
    device: int
    inode: int
    path: str

    @property
    def is_file(self) -> bool:
        """Generated code may be mapped from a file that only exists in memory."""
        return bool(self.inode) and not self.path.startswith(("/memfd:", "/dev/zero", "/SYSV"))


def parse_mappings(maps: bytes) -> list[CodeMapping]:
    return [
        CodeMapping(
            int(start, 16),
            int(end, 16),
            int(offset, 16),
            os.makedev(int(major, 16), int(minor, 16)),
            int(inode),
            os.fsdecode(path.removesuffix(b" (deleted)").replace(b"\\012", b"\n")),
        )
        for start, end, offset, major, minor, inode, path in _EXECUTABLE.findall(maps)
    ]


def open_mapped(proc: Path, mapping: CodeMapping) -> int | None:
    """A descriptor for reading the mapped file, if there is any way to it."""
    # Under the job's root the device is not compared: on btrfs and overlayfs, stat and maps disagree.
    ways: tuple[tuple[Callable[[], int], int | None, int | None], ...] = (
        (lambda: os.open(proc / f"map_files/{mapping.start:x}-{mapping.end:x}", os.O_PATH), None, None),
        (lambda: _find_under(proc / "root", mapping.path), mapping.inode, None),
        (lambda: os.open(proc / "exe", os.O_PATH), mapping.inode, mapping.device),
        (lambda: _find_under(Path("/"), mapping.path), mapping.inode, mapping.device),  # it may have ended
    )
    for find, inode, device in ways:
        with contextlib.suppress(OSError):
            handle = find()
            try:
                found = os.fstat(handle)
                if (
                    stat.S_ISREG(found.st_mode)
                    and inode in (None, found.st_ino)
                    and device in (None, found.st_dev)
                ):
                    return os.open(procfs.path("self", f"fd/{handle}"), os.O_RDONLY | os.O_NONBLOCK)
            finally:
                os.close(handle)
    return None


def _find_under(root: Path, path: str) -> int:
    handle = os.open(root, os.O_PATH)
    for part in filter(None, path.split("/")):
        parent = handle
        try:
            handle = os.open(part, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)
        finally:
            os.close(parent)
    return handle
