"""What a Python command line runs. Only the script or module is kept: arguments hold secrets."""

import os
import re
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

INTERPRETER_NAME = re.compile(r"(?:python|platform-python)(\d\.\d+|\d)?[a-z]{0,2}")


class Program(Enum):
    SCRIPT = auto()
    LAUNCHER = auto()
    HELPER = auto()
    FORK_SERVER = auto()
    SPAWNED = auto()
    """Started by multiprocessing to run a function of its parent's."""
    OPPROFD_CLIENT = auto()
    OPPROFD_DAEMON = auto()


class Command(NamedTuple):
    name: str
    kind: Program


_LAUNCHER = re.compile(
    r"torchrun|torch\.distributed\.(run|launch)|accelerate(-launch|\.commands\..*)?|deepspeed(\.launcher\..*)?"
    r"|ds|paddle\.distributed\.(fleet\.)?launch|fleetrun|horovodrun|fabric|torchx|colossalai|composer"
    r"|conda|poetry|pipenv|pdm|hatch"
)
_HELPER = re.compile(r"tensorboard(\.main)?|wandb(-service)?|pip3?|nvitop|gpustat|debugpy(\..*)?")
_BY_CODE = (
    ("multiprocessing.spawn", Command("multiprocessing", Program.SPAWNED)),
    ("multiprocess.spawn", Command("multiprocessing", Program.SPAWNED)),
    (".forkserver import", Command("forkserver", Program.FORK_SERVER)),
    (".resource_tracker import", Command("resource_tracker", Program.HELPER)),
    ("from opprofd.daemon", Command("opprofd", Program.OPPROFD_DAEMON)),
)
_OPTIONS_WITH_VALUE = "cmWX"


def parse_command(words: Sequence[str], kernel_name: str) -> Command:
    if not words or not INTERPRETER_NAME.fullmatch(os.path.basename(words[0])):
        # An embedding program, or a title that the process gave itself and that may hold its arguments.
        return Command(kernel_name, Program.HELPER if _HELPER.match(kernel_name) else Program.SCRIPT)
    option, program, arguments = _split(words[1:])
    if option == "c":
        return next(
            (found for mark, found in _BY_CODE if mark in program), Command("python -c", Program.SCRIPT)
        )
    if "_inductor/compile_worker" in program:
        return Command("compile_worker", Program.HELPER)
    name = program if option == "m" else _script_name(program)
    return Command(name or "python", _kind(name, arguments))


def _split(words: Sequence[str]) -> tuple[str, str, Sequence[str]]:
    """Skips the interpreter's options: `c`, `m` or nothing, then the program, then its arguments."""
    rest = list(words)
    while rest and rest[0].startswith("-") and rest[0] != "-":
        word = rest.pop(0)
        if word == "--check-hash-based-pycs":
            del rest[:1]
        elif match := re.fullmatch(rf"-[a-zA-Z]*?([{_OPTIONS_WITH_VALUE}])(.*)", word, re.DOTALL):
            value = match[2] or (rest.pop(0) if rest else "")
            if match[1] in "cm":
                return match[1], value, rest
    return "", rest[0] if rest and rest[0] != "-" else "", rest[1:]


def _script_name(path: str) -> str:
    folder, name = os.path.split(path.rstrip("/"))
    return os.path.basename(folder) or name if name == "__main__.py" else name


def _kind(name: str, arguments: Sequence[str]) -> Program:
    if name == "opprofd":
        return Program.OPPROFD_DAEMON if "serve" in arguments[:1] else Program.OPPROFD_CLIENT
    if name.startswith(("opprofd.daemon", "opprofd.analysis")):
        return Program.OPPROFD_DAEMON
    if name.endswith("loky.backend.popen_loky_posix"):
        return Program.SPAWNED
    if _LAUNCHER.fullmatch(name):
        return Program.LAUNCHER
    return Program.HELPER if _HELPER.fullmatch(name) else Program.SCRIPT
