"""Telling the user's own lines from those of libraries."""

import re
from functools import lru_cache

from opprofd.analysis.stacks import Frame, Stack

_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib(64)?/python\d\.\d+t?/|^<(frozen|built-in)|^$")


@lru_cache(maxsize=8192)
def is_user_file(file: str) -> bool:
    return not _LIBRARY.search(file)


def user_frame(stack: Stack) -> Frame | None:
    """The innermost frame that is the user's own."""
    return next((frame for frame in reversed(stack) if is_user_file(frame.file)), None)
