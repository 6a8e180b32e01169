"""What loading the agent would do to a process. Nothing is done to it here."""

from opprofd.common.errors import OpprofdError
from opprofd.common.text import storable
from opprofd.daemon.sources.trace.inject.by_ptrace import prove_host
from opprofd.daemon.sources.trace.inject.connecting import explained
from opprofd.daemon.sources.trace.inject.injector import Refusal
from opprofd.daemon.sources.trace.inject.preflight import choose_method, require_ptrace_host
from opprofd.daemon.sources.trace.inject.rendezvous import find_agent
from opprofd.daemon.targets.target import Target
from opprofd.protos.v1.inspect_pb2 import SOURCE_STATE_DEGRADED, SOURCE_STATE_OFF, SOURCE_STATE_OK, CheckItem

_NAME = "agent"
_EFFECTS = {
    "remote_exec": "by Python's remote-execution protocol, with no pause",
    "ptrace": "by ptrace, with one brief stop of the main thread",
}


def check(target: Target | None) -> CheckItem:
    if target is None:
        return _check_host()
    try:
        with explained(target):
            detail = _describe(target)
    except OpprofdError as error:
        return CheckItem(
            name=_NAME, state=SOURCE_STATE_OFF, detail=storable(error.cause), remedy=error.remedy
        )
    return CheckItem(name=_NAME, state=SOURCE_STATE_OK, detail=detail)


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


def _check_host() -> CheckItem:
    try:
        require_ptrace_host()
        prove_host()
    except (Refusal, OpprofdError) as error:
        cause, *remedy = error.args
        return CheckItem(name=_NAME, state=SOURCE_STATE_DEGRADED, detail=cause, remedy="".join(remedy))
    return CheckItem(name=_NAME, state=SOURCE_STATE_OK, detail="the self-test of loading by ptrace passed")
