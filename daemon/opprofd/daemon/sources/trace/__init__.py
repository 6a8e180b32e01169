"""Traced windows and counted steps, from the agent in the job."""

from opprofd.daemon.sources.trace.inject import check
from opprofd.daemon.sources.trace.tracer import JobTracer

__all__ = ["JobTracer", "check"]
