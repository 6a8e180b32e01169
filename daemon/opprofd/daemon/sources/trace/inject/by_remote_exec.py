"""Loading by Python 3.14's remote-execution protocol (PEP 768), which never stops the job.

We write a script's path into the main thread's state and raise a flag. The job opens the script later, as
its own user and in its own mount namespace, and complains on its stderr if the script has gone by then.
"""

import contextlib
import os
import secrets
import stat
import struct
import time
from collections.abc import Iterator
from dataclasses import dataclass

from opprofd.daemon.linux import procfs
from opprofd.daemon.sources.trace.inject.bootstrap import bootstrap_text
from opprofd.daemon.sources.trace.inject.injector import Refusal
from opprofd.daemon.sources.trace.inject.injector.interpreter import InterpreterImage
from opprofd.daemon.sources.trace.inject.injector.memory import TraceeMemory
from opprofd.daemon.targets.permissions import Capability, own_credentials
from opprofd.daemon.targets.target import Target

_FOR_FILES = 3  # after the real, effective and saved ids
_COOKIE = b"xdebugpy"
# _Py_DebugOffsets is fixed from a minor version's first final release on. Each layout picks out: the cookie and
# the version; the runtime's finalizing and interpreters_head; an interpreter's id, next and threads_main; the six
# fields of debugger_support.
_DEBUG_OFFSETS = {(3, 14): struct.Struct("<8sQ16xQQ8xQQ8xQ624x6Q")}
_PY_RELEASE_LEVEL_FINAL = 0xF0  # as it stands in PY_VERSION_HEX
_PY_EVAL_PLEASE_STOP_BIT = 1 << 5
_MAX_INTERPRETERS = 1024
_FOLDERS = ("/dev/shm", "/tmp", "/var/tmp", "/run")
_TIME_TO_OPEN_S = 1.0


class NoFolderError(Exception):
    """The job has no folder in which a script would be safe."""


@dataclass(frozen=True)
class Mailbox:
    """Addresses in the state of the main interpreter's main thread."""

    eval_breaker: int
    pending: int
    path: int
    path_size: int


def find_mailbox(memory: TraceeMemory, interpreter: InterpreterImage) -> Mailbox | None:
    """None if this Python does not speak the protocol as we know it."""
    layout = _DEBUG_OFFSETS.get(interpreter.version)
    runtime = interpreter.image.address_of("_PyRuntime")
    if layout is None or runtime is None:
        return None
    offsets = layout.unpack(memory.read(runtime, layout.size))
    cookie, version, finalizing, head, id_, next_, main, *support = offsets
    eval_breaker, mailbox, enabled, pending, path, path_size = support
    if cookie != _COOKIE or version & _PY_RELEASE_LEVEL_FINAL != _PY_RELEASE_LEVEL_FINAL:
        return None
    state = memory.integer(runtime + head)
    for _ in range(_MAX_INTERPRETERS):
        if not state or memory.integer(state + id_) == 0:
            break
        state = memory.integer(state + next_)
    thread = state and memory.integer(state + main)
    allowed = state and memory.integer(state + enabled, 4) == 1
    if not (thread or allowed) or memory.integer(runtime + finalizing):
        raise Refusal("its Python is starting or exiting", "try again once it runs")
    if not allowed:
        raise Refusal(
            "it has remote debugging turned off",
            "unset PYTHON_DISABLE_REMOTE_DEBUG for the job, or start it with `opprofd run --trace -- COMMAND`",
        )
    if not thread:  # the script has ended, and Python waits for the threads that it started
        return None
    return Mailbox(thread + eval_breaker, thread + mailbox + pending, thread + mailbox + path, path_size)


def has_script_folder(target: Target) -> bool:
    is_ours = target.status().numbers("Uid")[_FOR_FILES] == os.geteuid()
    if not (is_ours or own_credentials().has(Capability.CHOWN)):
        return False  # the script could not be handed to the job's user
    return any(os.access(".", os.W_OK, dir_fd=folder) for _, folder in _safe_folders(target))


@contextlib.contextmanager
def queued_by_remote_exec(
    target: Target, interpreter: InterpreterImage, deadline_unix_ns: int
) -> Iterator[None]:
    """The block waits for the agent, and raises if it does not come."""
    with TraceeMemory(target.pid, writable=True) as memory, _script(target, deadline_unix_ns) as path:
        mailbox = find_mailbox(memory, interpreter)
        if mailbox is None or len(path) >= mailbox.path_size or not target.alive():
            raise Refusal("it changed while we looked", "try again")
        if memory.integer(mailbox.pending, 4):
            raise Refusal(
                "another debugger's script is waiting to run in it",
                f"see why with `opprofd dump {target.pid}`",
            )
        memory.write(mailbox.path, path.encode() + b"\0")
        memory.write(mailbox.pending, struct.pack("<i", 1))
        # Not atomic, here as in sys.remote_exec, so only the one byte is touched.
        flags = memory.integer(mailbox.eval_breaker, 1)
        memory.write(mailbox.eval_breaker, bytes([flags | _PY_EVAL_PLEASE_STOP_BIT]))
        try:
            yield
        except BaseException:
            with contextlib.suppress(OSError):
                memory.write(mailbox.pending, struct.pack("<i", 0))
                time.sleep(_TIME_TO_OPEN_S)  # it may have taken the request just before
            raise


@contextlib.contextmanager
def _script(target: Target, deadline_unix_ns: int) -> Iterator[str]:
    status = target.status()
    name = f"opprofd-{secrets.token_hex(8)}.py"
    for folder_path, folder in _safe_folders(target):
        path = f"{folder_path}/{name}"
        try:
            if _write(
                folder, name, bootstrap_text(status.own_pid, deadline_unix_ns, "remote_exec", path), status
            ):
                yield path
                return
        finally:
            with contextlib.suppress(OSError):
                os.unlink(name, dir_fd=folder)
    raise NoFolderError


def _write(folder: int, name: str, text: str, status: procfs.Status) -> bool:
    """Leaves a file that only the job's user can read, and that it can remove if we are killed."""
    try:
        with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o400, dir_fd=folder), "wb") as file:
            file.write(text.encode())
            os.fchmod(file.fileno(), 0o400)
            if (uid := status.numbers("Uid")[_FOR_FILES]) != os.geteuid():
                os.fchown(file.fileno(), uid, status.numbers("Gid")[_FOR_FILES])
    except OSError:  # read-only, full, or not ours to write
        return False
    return True


def _safe_folders(target: Target) -> Iterator[tuple[str, int]]:
    """The job's folders that it can enter and in which no third user can swap a file. No link is followed."""
    owners = (0, os.geteuid(), job_uid := target.status().numbers("Uid")[_FOR_FILES])
    for path in _FOLDERS:
        with contextlib.ExitStack() as stack:
            try:
                folder = os.open(procfs.path(target.pid, "root"), os.O_PATH | os.O_DIRECTORY)
                stack.callback(os.close, folder)
                safe = _guarded(os.fstat(folder), owners, job_uid)
                for part in path.split("/")[1:]:
                    folder = os.open(part, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
                    stack.callback(os.close, folder)
                    safe &= _guarded(os.fstat(folder), owners, job_uid)
            except OSError:
                continue
            if safe:
                yield path, folder


def _guarded(folder: os.stat_result, owners: tuple[int, ...], job_uid: int) -> bool:
    shared = folder.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    enterable = folder.st_mode & (stat.S_IXUSR if folder.st_uid == job_uid else stat.S_IXOTH)
    return bool(folder.st_uid in owners and enterable and (not shared or folder.st_mode & stat.S_ISVTX))
