"""The frameworks that can be traced. None is ever imported: we use those that the job has imported."""

from __future__ import annotations

import sys

from .base import Framework, Listener
from .jax import Jax
from .paddle import Paddle
from .torch import Torch


def imported(known: list[Framework], listener: Listener) -> list[Framework]:
    """The frameworks beyond `known` whose import has finished."""
    found: list[Framework] = []
    for kind in (Torch, Paddle, Jax):
        module = sys.modules.get(kind.name)
        if module is None or kind.needs not in sys.modules or any(type(old) is kind for old in known):
            continue
        if not getattr(getattr(module, "__spec__", None), "_initializing", False):
            found.append(kind(module, listener))
    return found
