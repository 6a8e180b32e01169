"""Looking at an agent from outside, and talking to it as the trace source would."""

import time

from opprofd.common.units import SECOND
from opprofd.daemon.linux import procfs
from opprofd.daemon.sources.trace import messages
from opprofd.daemon.sources.trace.inject import connect
from opprofd.daemon.targets.target import Target
from tests.support.jobs import PATIENCE_S, wait_until


def agent_threads(pid):
    return [tid for tid in procfs.thread_ids(pid) if procfs.thread_name(pid, tid) == "opprofd-agent"]


def wait_until_dormant(pid):
    """Until the agent's thread, if there is one, sleeps through several of the ticks of a session."""

    def activity():
        statuses = (procfs.read_status(pid, tid) for tid in agent_threads(pid))
        return [(status.state, status.number("voluntary_ctxt_switches")) for status in statuses]

    def dormant():
        before = activity()
        time.sleep(0.3 if before else 0)
        return before == activity() and all(state == "S" for state, _ in before)

    wait_until(dormant, "the agent to go dormant")


def assert_answers(link):
    link.send(messages.encode(messages.Watch(memory=False, gpu=None, nsight=False, longest_step_ns=SECOND)))
    message, _ = wait_until(lambda: link.receive(1), "the agent's answer")
    messages.decode(message)


def visit(pid):
    """Connects, has one exchange and leaves. Returns how the agent got there."""
    link = connect(Target(pid), PATIENCE_S)
    try:
        assert_answers(link)
    finally:
        link.close()
    return link.method
