"""Replacing attributes of the job's classes and modules, and putting them back."""

from __future__ import annotations

import functools
from typing import Any, Callable

from .guard import uncompiled

WRAPPER_FILE = "<frozen opprofd>"
"""Wrappers stay on the job's stacks while it works. Under this name no view takes them for the user's code."""

Before = Callable[[tuple, dict], Any]  # type: ignore[type-arg]
After = Callable[[Any, Any], Any]


def _template(original: Any, hooks: list[Any]) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        before, after = hooks
        token = before(args, kwargs) if before else None
        result = FAILED
        try:
            result = original(*args, **kwargs)
            return result
        except BaseException as error:
            if error.__traceback__ is not None and error.__traceback__.tb_next is not None:
                error.__traceback__ = (
                    error.__traceback__.tb_next
                )  # the job's traceback shows no frame of ours
            raise
        finally:
            if after:
                after(token, result)

    return wrapper


FAILED: Any = object()
"""What `after` is given in place of a result when the call raised."""

_WRAPPER_CODE = _template(None, []).__code__.replace(co_filename=WRAPPER_FILE)


class Patches:
    """A set of replaced attributes. Any thread may undo them, at any time."""

    def __init__(self) -> None:
        self._replaced: dict[tuple[int, str], tuple[Any, str, Any, Any, list[Any]]] = {}

    def __bool__(self) -> bool:
        return bool(self._replaced)

    def wrap(self, owner: Any, name: str, before: Before | None = None, after: After | None = None) -> None:
        """Calls `before(args, kwargs)` and `after(what before gave, result)` around an attribute of `owner`.

        Neither may raise or be compiled: see `guarded`.
        An attribute that `owner` does not itself define is left alone.
        """
        stored = vars(owner).get(name)
        if stored is None or (id(owner), name) in self._replaced:
            return
        original = getattr(owner, name)
        hooks = [before, after]
        wrapper = _template(original, hooks)
        wrapper.__code__ = _WRAPPER_CODE
        functools.update_wrapper(
            wrapper, original, updated=() if isinstance(original, type) else ("__dict__",)
        )
        uncompiled(wrapper)
        self.replace(
            owner, name, staticmethod(wrapper) if isinstance(stored, staticmethod) else wrapper, hooks
        )

    def replace(self, owner: Any, name: str, replacement: Any, hooks: list[Any]) -> None:
        """`hooks` are what the replacement calls, and are set to None on undoing."""
        self._replaced[id(owner), name] = (owner, name, vars(owner)[name], replacement, hooks)
        setattr(owner, name, replacement)

    def undo(self) -> None:
        replaced, self._replaced = self._replaced, {}
        for owner, name, stored, replacement, hooks in replaced.values():
            # Someone may have kept our wrapper, or put theirs over it: from now on it only passes calls on.
            hooks[:] = [None] * len(hooks)
            if vars(owner).get(name) is replacement:
                setattr(owner, name, stored)


def family(base: type) -> list[type]:
    """`base` and every class that derives from it."""
    found = [base]
    for member in found:
        children: list[type] = type.__subclasses__(member)
        found += [child for child in children if child not in found]
    return found
