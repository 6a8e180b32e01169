"""Getting the agent into a job, and a link to it."""

import time

from opprofd.analysis.errors import OpprofdError
from opprofd.daemon.sources.trace.loading.link import AgentLink
from opprofd.daemon.sources.trace.loading.rendezvous import find_agent, reach_agent
from opprofd.daemon.targets.target import Target
from opprofd.protos.v1.inspect_pb2 import SOURCE_STATE_DEGRADED, CheckItem

__all__ = ["AgentLink", "check", "connect"]


def connect(target: Target, timeout_s: float) -> AgentLink:
    deadline = time.monotonic() + timeout_s
    while (address := find_agent(target)) is None:
        if time.monotonic() > deadline:
            raise OpprofdError("the job holds no agent", "start it with `opprofd run --trace`")
        time.sleep(0.02)
    link = AgentLink(reach_agent(target, address))
    link.shake_hands(timeout_s)
    return link


def check(target: Target | None) -> CheckItem:
    return CheckItem(name="agent", state=SOURCE_STATE_DEGRADED, detail="only by `opprofd run --trace`")
