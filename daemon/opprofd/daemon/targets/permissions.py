"""Whether we may read a process's memory, and if not, the one rule that forbids it."""

import enum
import os
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

from opprofd.common.errors import DeniedError
from opprofd.daemon.linux import procfs
from opprofd.daemon.targets.labels import user_name

YAMA_ADMIN_ONLY = 2
YAMA_NOBODY = 3
_PARANOIA_THAT_FORBIDS_PERF = 3


class Capability(enum.IntEnum):
    CHOWN = 0
    DAC_OVERRIDE = 1
    DAC_READ_SEARCH = 2
    SYS_PTRACE = 19
    SYS_ADMIN = 21
    PERFMON = 38


class ProcessCredentials(NamedTuple):
    uids: frozenset[int]
    gids: frozenset[int]
    capabilities: int

    @property
    def may_trace_any(self) -> bool:
        return self.has(Capability.SYS_PTRACE)

    @property
    def may_read_any_file(self) -> bool:
        return self.has(Capability.DAC_OVERRIDE) or self.has(Capability.DAC_READ_SEARCH)

    def has(self, capability: Capability) -> bool:
        return bool(self.capabilities >> capability & 1)


def read_credentials(pid: procfs.Pid, capability_set: str = "CapPrm") -> ProcessCredentials:
    status = procfs.read_status(pid)
    uids, gids = (frozenset(status.numbers(name)[:3]) for name in ("Uid", "Gid"))
    return ProcessCredentials(uids, gids, status.number(capability_set, 16) or 0)


def own_credentials() -> ProcessCredentials:
    return read_credentials("self", "CapEff")


def yama_scope() -> int:
    return procfs.kernel_setting("yama/ptrace_scope") or 0


def may_read_memory(pid: int) -> bool:
    """The kernel guards `personality` by the same test as memory, so this asks without touching the job."""
    try:
        descriptor = os.open(procfs.path(pid, "personality"), os.O_RDONLY)
    except PermissionError:
        return own_credentials().may_trace_any  # the file's mode refused us, and the test was not made
    except OSError:
        return True  # it has gone, or a sandbox lacks the file: whoever reads will find out
    try:
        os.read(descriptor, 1)
    except OSError as error:
        return not isinstance(error, PermissionError)
    finally:
        os.close(descriptor)
    return True


def may_use_perf(pid: int) -> bool:
    """perf asks less than reading memory does: Yama lets it by."""
    paranoia = procfs.kernel_setting("perf_event_paranoid")
    return paranoia is not None and paranoia < _PARANOIA_THAT_FORBIDS_PERF and bool(procfs.executable(pid))


def grant(capability: Capability) -> str:
    """The remedy for lacking it."""
    return (
        f"give opprofd CAP_{capability.name}: `--cap-add {capability.name}` for Docker, "
        "securityContext.capabilities.add for Kubernetes, CapabilityBoundingSet for systemd"
    )


def denial(pid: int, command: str = "attach") -> DeniedError:
    """Why reading `pid` was refused. The remedy repeats `command`."""
    try:
        owns_its_files = os.stat(procfs.path(pid, "status")).st_uid == os.geteuid()
    except OSError:
        owns_its_files = True
    return explain_denial(
        pid, own_credentials(), read_credentials(pid), yama_scope(), owns_its_files, command
    )


def explain_denial(
    pid: int | str,
    ours: ProcessCredentials,
    theirs: ProcessCredentials,
    yama: int,
    owns_its_files: bool,
    command: str,
) -> DeniedError:
    """Follows the kernel's __ptrace_may_access, but begins with the rules that sudo would not get round."""
    sudo = sudo_command(f"{command} {pid}")
    if yama >= YAMA_NOBODY:
        return DeniedError(
            f"this host lets nobody read process {pid} (kernel.yama.ptrace_scope is 3)",
            "lower kernel.yama.ptrace_scope in /etc/sysctl.d and reboot",
        )
    if ours.may_trace_any and not ours.has(Capability.DAC_OVERRIDE) and not owns_its_files:
        return DeniedError(
            f"opprofd lacks CAP_DAC_OVERRIDE, without which it cannot open /proc/{pid}/mem",
            grant(Capability.DAC_OVERRIDE),
        )
    if ours.may_trace_any:
        return DeniedError(
            f"a security module or a user namespace keeps opprofd from reading process {pid}",
            "run opprofd unconfined on the host, or inside the job's container",
        )
    if ours.uids == {0}:
        return DeniedError(
            f"opprofd is root but lacks CAP_SYS_PTRACE, which reading process {pid} needs",
            grant(Capability.SYS_PTRACE),
        )
    if others := theirs.uids - ours.uids:
        return DeniedError(f"process {pid} belongs to another user, {user_name(min(others))}", sudo)
    if theirs.gids != ours.gids:
        return DeniedError(f"process {pid} runs under another group", sudo)
    if theirs.capabilities & ~ours.capabilities:
        return DeniedError(f"process {pid} holds capabilities that opprofd lacks", sudo)
    if not owns_its_files:
        return DeniedError(f"process {pid} is marked as not dumpable, so only root may read it", sudo)
    if yama >= YAMA_ADMIN_ONLY:
        return DeniedError(
            f"this host lets only root read process {pid} (kernel.yama.ptrace_scope is 2)", sudo
        )
    if yama:
        return DeniedError(
            f"this host keeps opprofd from reading process {pid} (kernel.yama.ptrace_scope is 1)",
            f"{sudo}, or start the job with `opprofd run -- COMMAND`",
        )
    return DeniedError(
        f"a security module or a seccomp filter keeps opprofd from reading process {pid}", sudo
    )


def sudo_command(arguments: str) -> str:
    """With the full path, since root's PATH seldom holds opprofd."""
    script = Path(sys.executable).with_name("opprofd")
    program = [str(script)] if os.access(script, os.X_OK) else [sys.executable, "-m", "opprofd"]
    if user_site := next((path for path in sys.path if "/.local/lib/" in path), None):
        program = ["env", f"PYTHONPATH={user_site}", *program]  # root would not see `pip install --user`
    return f"run `sudo {shlex.join(program)} {arguments}`"
