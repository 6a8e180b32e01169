"""The frameworks that can be traced. None is ever imported: we use those that the job has imported."""

from __future__ import annotations

import sys

from .base import Framework, Listener
from .jax import Jax
from .paddle import Paddle
from .torch import Torch

_KINDS: tuple[type[Framework], ...] = (Torch, Paddle, Jax)


def nearly_imported(known: list[Framework]) -> bool:
    return any(kind.needs in sys.modules and _importing(kind.name) for kind in _unknown(known))


def imported(known: list[Framework], listener: Listener) -> list[Framework]:
    """The frameworks beyond `known` whose import has finished."""
    found: list[Framework] = []
    for kind in _unknown(known):
        module = sys.modules.get(kind.name)
        if module is not None and kind.needs in sys.modules and not _importing(kind.name):
            found.append(kind(module, listener))
    return found


def _unknown(known: list[Framework]) -> list[type[Framework]]:
    return [kind for kind in _KINDS if not any(type(old) is kind for old in known)]


def _importing(name: str) -> bool:
    return bool(getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False))
