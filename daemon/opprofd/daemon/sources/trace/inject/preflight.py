"""Which way the agent can get into a process, found by reading only."""

import contextlib
import platform
import time
from dataclasses import dataclass

from opprofd.common.text import printable
from opprofd.daemon.linux import procfs
from opprofd.daemon.sources.trace.inject.by_remote_exec import find_mailbox, has_script_folder
from opprofd.daemon.sources.trace.inject.injector import USE_RUN, Refusal
from opprofd.daemon.sources.trace.inject.injector.image import EM_X86_64
from opprofd.daemon.sources.trace.inject.injector.interpreter import InterpreterImage, find_interpreter
from opprofd.daemon.sources.trace.inject.injector.libc import find_libc
from opprofd.daemon.sources.trace.inject.injector.memory import TraceeMemory, read_mappings
from opprofd.daemon.sources.trace.inject.lock_waits import lock_wait
from opprofd.daemon.targets.target import Target

_NEWEST_FOR_PTRACE = (3, 14)
# What gVisor's kernel says of itself, whatever the host runs.
_GVISOR_BUILD = "#1 SMP Sun Jan 10 15:06:54 PST 2016"
# The native sampler seizes threads for a moment; a debugger stays.
_TRACER_POLLS, _TRACER_POLL_S = 50, 0.007


@dataclass(frozen=True)
class LoadMethod:
    method: str
    interpreter: InterpreterImage


def choose_method(target: Target, remote_exec: bool = True) -> LoadMethod:
    """Raises Refusal, or OSError if the process cannot be read."""
    status = target.status()
    if status.state == "T":
        raise Refusal("it is stopped", "continue it first")
    with TraceeMemory(target.pid, writable=True) as memory:  # as loading opens it, which takes more rights
        mappings = read_mappings(target.pid)
        interpreter = find_interpreter(target.pid, memory, mappings)
        if remote_exec and find_mailbox(memory, interpreter) and has_script_folder(target):
            if lock_wait(target):  # woken from that, Python runs pending calls but no debugger's script
                with contextlib.suppress(Refusal):
                    return choose_method(target, remote_exec=False)
            return LoadMethod("remote_exec", interpreter)
        require_ptrace_host()
        if interpreter.image.machine != EM_X86_64 or not (3, 8) <= interpreter.version <= _NEWEST_FOR_PTRACE:
            raise Refusal("its Python is not one that we know how to enter", USE_RUN)
        if "shstk" in status.words("x86_Thread_features"):
            raise Refusal("it runs with a shadow stack, which forbids a call from outside", USE_RUN)
        find_libc(memory, mappings)
    _require_no_debugger(target)
    return LoadMethod("ptrace", interpreter)


def require_ptrace_host() -> None:
    if platform.machine() != "x86_64":
        raise Refusal(
            f"loading by ptrace needs x86-64, not {platform.machine()}", f"{USE_RUN}, or use Python 3.14"
        )
    if platform.version() == _GVISOR_BUILD:
        raise Refusal("loading by ptrace is not safe under gVisor", f"{USE_RUN}, or use Python 3.14")


def _require_no_debugger(target: Target) -> None:
    for _ in range(_TRACER_POLLS):
        if not (tracer := target.status().number("TracerPid") or 0):
            return
        if procfs.executable(tracer) == procfs.executable("self"):
            return  # a helper of ours, and the injector retries
        time.sleep(_TRACER_POLL_S)
    name = printable(procfs.thread_name(tracer, tracer)) or "a debugger"
    raise Refusal(f"it is traced by {name} (pid {tracer})", "detach that first")
