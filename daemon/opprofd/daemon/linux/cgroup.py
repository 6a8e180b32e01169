"""The CPU quota of a process's cgroup, and the time for which it has been throttled. Versions 1 and 2."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from opprofd.daemon.linux import procfs

_THROTTLED = re.compile(r"^throttled_(usec|time) (\d+)$", re.MULTILINE)


class CpuLimit(NamedTuple):
    cores: float | None = None
    throttled_ns: int | None = None


def cpu_cgroup_folders(cgroups: str, mountinfo: str) -> list[str]:
    """The folders of the cgroup and its ancestors, from /proc/PID/cgroup and our own mountinfo."""
    entries = [line.split(":", 2) for line in cgroups.split("\n") if line.count(":") >= 2]
    version_1 = [path for _, controllers, path in entries if "cpu" in controllers.split(",")]
    paths = version_1 or [path for _, controllers, path in entries if not controllers]
    for root, mount_point in _mounts(mountinfo, bool(version_1)) if paths else ():
        path = PurePosixPath(paths[0])
        if path.is_relative_to(root) and ".." not in (inside := path.relative_to(root)).parts:
            return [str(mount_point / folder) for folder in (inside, *inside.parents)]
    return []


def _mounts(mountinfo: str, version_1: bool) -> Iterator[tuple[str, PurePosixPath]]:
    for line in mountinfo.split("\n"):
        mount, filesystem = (part.split() for part in line.partition(" - ")[::2])
        if len(mount) < 5 or len(filesystem) < 3:
            continue
        kind, _, options = filesystem[:3]
        if (kind == "cgroup" and "cpu" in options.split(",")) if version_1 else kind == "cgroup2":
            yield mount[3], PurePosixPath(mount[4])


def read_cpu_limit(folders: list[str]) -> CpuLimit:
    """Of the level with the tightest quota: a pod's or a Slurm job's is set above the process's own."""
    quotas = [(cores, folder) for folder in folders if (cores := _quota_cores(folder)) is not None]
    if not quotas:
        return CpuLimit()
    cores, folder = min(quotas, key=lambda quota: quota[0])
    match = _THROTTLED.search(procfs.read_text(f"{folder}/cpu.stat"))
    return CpuLimit(cores, int(match[2]) * (1000 if match[1] == "usec" else 1) if match else None)


def _quota_cores(folder: str) -> float | None:
    words = procfs.read_bytes(f"{folder}/cpu.max").split() or [
        procfs.read_bytes(f"{folder}/cpu.cfs_{name}_us").strip() for name in ("quota", "period")
    ]
    limited = len(words) == 2 and all(word.isdigit() and int(word) for word in words)
    return int(words[0]) / int(words[1]) if limited else None
