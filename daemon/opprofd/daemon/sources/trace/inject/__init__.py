"""Getting the agent into a job, and a link to it. See docs/internals/agent.md."""

from opprofd.daemon.sources.trace.inject.connecting import check, connect
from opprofd.daemon.sources.trace.inject.link import AgentLink

__all__ = ["AgentLink", "check", "connect"]
