"""A real disk that is small enough to fill."""

import contextlib
import subprocess

from tests.support.needs import need_root


@contextlib.contextmanager
def small_disk(folder, size):
    need_root()
    disk = folder / "disk"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", disk], check=True)
    try:
        yield disk
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
