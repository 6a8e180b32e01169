"""What loading the agent would do to a process. Nothing is done to it here."""

from opprofd.common.errors import OpprofdError
from opprofd.daemon.sources.base import SourceHealth, degraded, ok
from opprofd.daemon.sources.trace.inject.by_ptrace import prove_host
from opprofd.daemon.sources.trace.inject.connecting import explained
from opprofd.daemon.sources.trace.inject.injector import Refusal
from opprofd.daemon.sources.trace.inject.preflight import choose_method, require_ptrace_host
from opprofd.daemon.sources.trace.inject.rendezvous import find_agent
from opprofd.daemon.targets.target import Target

_EFFECTS = {
    "remote_exec": "by Python's remote-execution protocol, with no pause",
    "ptrace": "by ptrace, with one brief stop of the main thread",
}


def check(target: Target | None) -> SourceHealth:
    if target is not None:
        with explained(target):
            return ok(_describe(target))
    try:
        require_ptrace_host()
        prove_host()
    except (Refusal, OpprofdError) as error:
        return degraded(*error.args)
    return ok("the self-test of loading by ptrace passed")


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
