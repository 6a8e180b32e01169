"""Asking PyTorch for the stacks that it has kept, without making it import its compiler."""

from __future__ import annotations

import sys
from threading import get_ident
from types import CodeType
from typing import Any, Callable, Tuple

from .patches import Patches

MOST_FRAMES = 256

Frame = Tuple[str, str, int]
"""A function, its file and a line."""


def function_name(code: CodeType) -> str:
    """As samples have it: with its class, from Python 3.11."""
    return getattr(code, "co_qualname", code.co_name)


def without_compiler(call: Callable[..., Any], *args: Any) -> Any:
    """To name a frame, PyTorch asks whether there is a `torch._inductor`, and asking imports it.

    That takes seconds, and in the middle of the job's own import of it, either may get half a module.
    """
    torch, thread, patches = sys.modules["torch"], get_ident(), Patches()
    lazily: Any = vars(torch).get("__getattr__")

    def refuse(name: str) -> Any:
        if name == "_inductor" and get_ident() == thread:
            raise AttributeError(name)
        return lazily(name)

    try:
        if "_inductor" not in vars(torch):
            patches.wrap(torch, "__getattr__", through=refuse)
        return call(*args)
    finally:
        patches.undo()


def stack_in(record: dict[str, Any]) -> tuple[Frame, ...]:
    """Of a block of memory or a collective, outermost first."""
    inner_first = record.get("frames", ())[:MOST_FRAMES]
    return tuple((frame["name"], frame["filename"], frame["line"]) for frame in inner_first)[::-1]
