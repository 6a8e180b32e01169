"""Finding the lines that no trace function may see run.

Before Python 3.12, a method that is called while any trace function is set gets one more reference to its
object. NumPy's `array.resize(...)` counts those, and raises. It is told from PIL's by its unused result.
"""

from __future__ import annotations

import dis
import sys
from types import CodeType
from typing import Iterator

REASON = "the job resizes an array in place, which fails in a traced line before Python 3.12"


def lines_that_resize(code: CodeType) -> Iterator[int]:
    if sys.version_info >= (3, 12) or "resize" not in code.co_names or "numpy" not in sys.modules:
        return
    line, depth, found = code.co_firstlineno, 0, None
    for instruction in dis.get_instructions(code):
        line, name = instruction.starts_line or line, instruction.opname
        if found is not None and depth == 0:  # the call has returned
            if name == "POP_TOP":
                yield found
            found = None
        if name == "LOAD_METHOD" and instruction.argval == "resize":
            found, depth = line, 0
        if found is not None:
            depth += dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
