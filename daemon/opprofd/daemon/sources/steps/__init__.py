"""Steps, counted from outside the job by hardware watchpoints on its bytecode."""

from opprofd.daemon.sources.steps.source import StepsSource, check

__all__ = ["StepsSource", "check"]
