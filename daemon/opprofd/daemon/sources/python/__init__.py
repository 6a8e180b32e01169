"""Python stacks, sampled by py-spy without ever pausing the job."""

from opprofd.daemon.sources.python.source import PythonSource, check

__all__ = ["PythonSource", "check"]
