"""What runs inside the job to count its steps and trace a few of them.

A `TraceSession` serves one daemon, and a `TracedBlock` traces a block of the calling thread's own code.
"""

from .block import TracedBlock
from .frameworks.base import Options
from .hooks.guard import TracingError
from .session import TraceSession

__all__ = ["Options", "TraceSession", "TracedBlock", "TracingError"]
