"""From a process to a link: the agent that is there, or else the plainest way that applies."""

import contextlib
import threading
import time
import weakref
from collections.abc import Iterator

from opprofd.common.errors import NotFoundError, OpprofdError
from opprofd.common.units import SECOND
from opprofd.daemon.linux import procfs
from opprofd.daemon.sources.base import SourceHealth, degraded, ok
from opprofd.daemon.sources.trace.inject.by_ptrace import prove_host, queued_by_ptrace, wake_from_lock_wait
from opprofd.daemon.sources.trace.inject.by_remote_exec import NoFolderError, queued_by_remote_exec
from opprofd.daemon.sources.trace.inject.injector import USE_RUN, Refusal
from opprofd.daemon.sources.trace.inject.link import LEASE_S, AgentLink
from opprofd.daemon.sources.trace.inject.preflight import choose_method, require_ptrace_host
from opprofd.daemon.sources.trace.inject.rendezvous import AgentAddress, find_agent, reach_agent
from opprofd.daemon.targets.permissions import denial
from opprofd.daemon.targets.target import Target

# A younger process may not have its libraries, its interpreter or its start-up hook's agent yet.
_STARTED_S = 1.0
_HOOK_STARTED_S = 10.0
_HOOK_VARIABLE = "OPPROFD_JOB_AGENT"
# From the bootstrap's deadline to the agent's socket, on a busy machine.
_LATE_S = 1.0
_SHORTEST_HANDSHAKE_S = 2.0
_FIRST_WAKING_S = 0.25
_FIRST_POLL_S, _SLOWEST_POLL_S = 0.005, 0.1
_EFFECTS = {
    "remote_exec": "by Python's remote-execution protocol, with no pause",
    "ptrace": "by ptrace, with one brief stop of the main thread",
}

_loading: "weakref.WeakValueDictionary[int, threading.Semaphore]" = weakref.WeakValueDictionary()
_loading_lock = threading.Lock()


def connect(target: Target, timeout_s: float, lease_s: float = LEASE_S) -> AgentLink:
    """Blocks for up to a few seconds more than `timeout_s`. It raises nothing but OpprofdError."""
    deadline = time.monotonic() + timeout_s
    with _loading_lock:
        turn = _loading.setdefault(target.pid, threading.Semaphore())
    with _explained(target):
        with turn:  # two attachments must not both load
            address = _await_start(target, deadline) or _load(target, deadline)
        link = AgentLink(reach_agent(target, address), lease_s)
        try:
            link.shake_hands(max(deadline - time.monotonic(), _SHORTEST_HANDSHAKE_S))
        except BaseException:
            link.close()
            raise
    return link


def check(target: Target | None) -> SourceHealth:
    """What `connect` would do to the process. Nothing is done to it here."""
    if target is not None:
        with _explained(target):
            return ok(_describe(target))
    try:
        require_ptrace_host()
        prove_host()
    except (Refusal, OpprofdError) as error:
        return degraded(*error.args)
    return ok("the self-test of loading by ptrace passed")


def foresee_failure(target: Target) -> OpprofdError | None:
    try:
        check(target)
    except OpprofdError as error:
        return error
    return None


def _describe(target: Target) -> str:
    if find_agent(target):
        return "the agent is already in the job, so --trace would load nothing"
    way = choose_method(target)
    if way.method == "ptrace":
        prove_host()
    major, minor = way.interpreter.version
    return (
        f"--trace would load the agent into Python {major}.{minor} {_EFFECTS[way.method]}; "
        "its thread stays, asleep, until the job ends"
    )


@contextlib.contextmanager
def _explained(target: Target) -> Iterator[None]:
    """Gives every failure of loading its cause and remedy."""
    cannot = f"the agent cannot be loaded into process {target.pid}"
    try:
        yield
    except (Refusal, OSError) as error:
        if not target.alive():
            raise NotFoundError(f"process {target.pid} has ended") from None
        if isinstance(error, PermissionError):
            raise denial(target.pid, "attach --trace") from None
        cause, *remedy = error.args if isinstance(error, Refusal) else (str(error), "try again")
        raise OpprofdError(f"{cannot}: {cause}", *remedy) from None


def _await_start(target: Target, deadline: float) -> AgentAddress | None:
    if address := find_agent(target):
        return address
    hooked = _HOOK_VARIABLE in procfs.environment(target.pid)
    age_s = time.clock_gettime(time.CLOCK_BOOTTIME) - target.start_ticks * procfs.TICK_NS / SECOND
    wait_s = (_HOOK_STARTED_S if hooked else _STARTED_S) - age_s
    # Half of the time stays for loading: `python -I` ignores the hook.
    return _await_agent(target, min(time.monotonic() + wait_s, (time.monotonic() + deadline) / 2))


def _load(target: Target, deadline: float) -> AgentAddress:
    # Real time, as the job may have a time namespace with a monotonic clock of its own.
    deadline_unix_ns = time.time_ns() + int((deadline - time.monotonic()) * SECOND)
    way = choose_method(target)
    if way.method == "remote_exec":
        try:
            with queued_by_remote_exec(target, way.interpreter, deadline_unix_ns):
                return _require_agent(target, deadline)
        except NoFolderError:
            choose_method(target, remote_exec=False)
    with queued_by_ptrace(target, deadline_unix_ns):
        return _await_waking(target, deadline) or _require_agent(target, deadline)


def _await_waking(target: Target, deadline: float) -> AgentAddress | None:
    pause_s = _FIRST_WAKING_S
    while time.monotonic() + pause_s < deadline and target.alive():
        if address := _await_agent(target, time.monotonic() + pause_s):
            return address
        wake_from_lock_wait(target)
        pause_s *= 2
    return None


def _require_agent(target: Target, deadline: float) -> AgentAddress:
    if address := _await_agent(target, deadline + _LATE_S):
        return address
    raise Refusal(
        "its main thread ran no Python in time: it is blocked, or in one long call",
        f"see where with `opprofd dump {target.pid}`, or {USE_RUN}",
    )


def _await_agent(target: Target, deadline: float) -> AgentAddress | None:
    pause_s = _FIRST_POLL_S
    while time.monotonic() < deadline and target.alive():
        time.sleep(pause_s)
        pause_s = min(pause_s * 1.3, _SLOWEST_POLL_S)
        if address := find_agent(target):
            return address
    return None
