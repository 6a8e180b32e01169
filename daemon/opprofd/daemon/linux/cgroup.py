"""A process's cgroups as the host names them, its CPU quota, and how long it was throttled. Versions 1 and 2.

In a cgroup namespace, as a pod has one, the kernel gives every path from the namespace's root: another pod is at
`/../../NAME`, and the host's mount at `/../../..`. The names above us are nowhere written, so we search the host's
mount for the folder that lists us. That mount is ours, or else that of the host's first process.
"""

import os
import re
from collections.abc import Iterator
from functools import cache, lru_cache
from glob import escape, iglob
from pathlib import PurePosixPath
from typing import NamedTuple

from opprofd.daemon.linux import procfs

_THROTTLED = re.compile(r"^throttled_(usec|time) (\d+)$", re.MULTILINE)
_ENTRY = re.compile(r"^(\d+):([^:\n]*):(.*)$", re.MULTILINE)


class CpuLimit(NamedTuple):
    cores: float | None = None
    throttled_ns: int | None = None


class Mount(NamedTuple):
    options: frozenset[str] | None
    """Of version 1, with the controllers among them."""
    root: str
    folder: str

    def holds(self, controllers: str) -> bool:
        """`controllers` is as in /proc/PID/cgroup, where version 2 has none."""
        return not controllers if self.options is None else self.options >= set(controllers.split(","))


def read_cgroups(pid: int) -> str:
    """/proc/PID/cgroup as it reads on the host, or in the outermost namespace that we can see."""
    return _ENTRY.sub(
        lambda entry: f"{entry[1]}:{entry[2]}:{_on_host(entry[2], entry[3])}", procfs.cgroups(pid)
    )


def cpu_limit(pid: int) -> CpuLimit:
    return read_cpu_limit(cpu_folders(procfs.cgroups(pid)))


def parse_mounts(mountinfo: str, prefix: str = "") -> Iterator[Mount]:
    for line in mountinfo.split("\n"):
        mount, filesystem = (part.split() for part in line.partition(" - ")[::2])
        if len(mount) >= 5 and len(filesystem) >= 3 and filesystem[0] in ("cgroup", "cgroup2"):
            options = frozenset(filesystem[2].split(",")) if filesystem[0] == "cgroup" else None
            yield Mount(options, mount[3], prefix + mount[4])


@cache
def _mounts() -> list[Mount]:
    ours, first = (procfs.read_text(procfs.path(pid, "mountinfo")) for pid in ("self", 1))
    mounts = [*parse_mounts(ours), *parse_mounts(first, procfs.path(1, "root"))]
    return [mount for mount in mounts if os.path.isdir(mount.folder)]


def _on_host(controllers: str, path: str) -> str:
    root = _namespace_root(controllers)
    if not root or path.split("/").count("..") > root.count("/"):
        return path
    return os.path.normpath(root + path)


@cache
def _namespace_root(controllers: str) -> str:
    """Empty if no mount reaches above it."""
    mounts = [m for m in _mounts() if m.holds(controllers) and set(m.root.split("/")) == {"", ".."}]
    own = {entry[1]: entry[2] for entry in _ENTRY.findall(procfs.cgroups(os.getpid()))}.get(controllers, "..")
    if mounts and ".." not in own.split("/"):
        top = max(mounts, key=lambda mount: len(mount.root))
        for folder in iglob(escape(top.folder) + "/*" * top.root.count("..") + "/"):
            if str(os.getpid()) in procfs.read_text(f"{folder}{own}/cgroup.procs").split():
                return folder.removeprefix(top.folder).rstrip("/")
    return ""


@lru_cache(maxsize=256)
def cpu_folders(cgroups: str) -> list[str]:
    """`cgroups` is /proc/PID/cgroup as we read it."""
    paths = {controllers: path for _, controllers, path in _ENTRY.findall(cgroups)}
    controllers = next((names for names in paths if "cpu" in names.split(",")), "")
    if controllers not in paths:
        return []
    mounts = [m._replace(root=_on_host(controllers, m.root)) for m in _mounts() if m.holds(controllers)]
    return cgroup_folders(_on_host(controllers, paths[controllers]), mounts)


def cgroup_folders(path: str, mounts: list[Mount]) -> list[str]:
    """The folders of the cgroup and of its ancestors, in the mount that shows most of them."""
    found: list[list[str]] = [[]]
    for mount in mounts:
        if PurePosixPath(path).is_relative_to(mount.root):
            inside = PurePosixPath(path).relative_to(mount.root)
            if ".." not in inside.parts:
                found.append([str(mount.folder / folder) for folder in (inside, *inside.parents)])
    return max(found, key=len)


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
