"""Which Python and which framework a process runs, told from the files that it has mapped."""

import os
import re
from typing import NamedTuple

from opprofd.analysis.classify.frameworks import INSTALLATIONS
from opprofd.daemon.linux import procfs
from opprofd.daemon.targets.command_line import INTERPRETER_NAME

DEEP_LEARNING_FRAMEWORKS = ("paddle", "torch", "jax")
_LIBPYTHON = re.compile(rb"/libpython(\d)\.(\d+)(t?)[a-z]*\.so")
_EXTENSION = re.compile(rb"\.cpython-(\d)(\d+)(t?)[a-z]*-")


class Runtime(NamedTuple):
    python_version: str = ""
    framework: str = ""
    framework_version: str = ""


def read_runtime(pid: int) -> Runtime | None:
    """None if the process is not Python."""
    # Of another user's process only the command line can be read.
    program = procfs.executable(pid) or "".join(procfs.command_line(pid)[:1])
    named = INTERPRETER_NAME.fullmatch(os.path.basename(program))
    maps = procfs.read(pid, "maps")
    mapped = _LIBPYTHON.search(maps) or _EXTENSION.search(maps)
    if mapped:
        version = (b"%s.%s%s" % mapped.groups()).decode()
    elif named:
        version = named[1] if "." in (named[1] or "") else ""
    else:
        return None
    return Runtime(version, *_framework(pid, maps))


def _framework(pid: int, maps: bytes) -> tuple[str, str]:
    for framework, marks, distribution in INSTALLATIONS:  # the first that is mapped names the process
        for mark in marks:
            if (end := maps.find(mark)) >= 0:
                start = maps.find(b"/", maps.rfind(b"\n", 0, end) + 1)
                return framework, _installed_version(pid, os.fsdecode(maps[start:end]), distribution)
    return "", ""


def _installed_version(pid: int, site: str, distribution: str) -> str:
    """From the names in the folder alone, so that no file of the job's is opened."""
    names = procfs.list_folder(pid, f"root{site}")
    pattern = re.compile(rf"{distribution}-(\d[\w.+!]*?)(-py[\d.]+)?\.(dist|egg)-info", re.ASCII)
    versions = {match[1] for match in map(pattern.fullmatch, names) if match}
    return versions.pop() if len(versions) == 1 else ""
