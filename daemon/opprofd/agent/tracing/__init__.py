"""What runs inside the job to count its steps and trace a few of them.

A `Session` serves one daemon, and a `Block` traces a stretch of the calling thread's own code.
"""

from .block import Block
from .frameworks.base import Options
from .guard import TracingError
from .session import Session

__all__ = ["Block", "Options", "Session", "TracingError"]
