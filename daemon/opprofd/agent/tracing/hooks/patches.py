"""Replacing attributes of the job's classes and modules, and putting them back."""

from __future__ import annotations

import functools
from typing import Any, Callable

from .guard import uncompiled

WRAPPER_FILE = "<frozen opprofd, hidden as importlib._bootstrap is>"
"""Wrappers stay on the job's stacks while it works. By this name, warnings and logging skip their frames."""

Before = Callable[[tuple, dict], Any]  # type: ignore[type-arg]
After = Callable[[Any, Any], Any]


def _template(original: Any, hooks: list[Any]) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        before, after, through = hooks
        token = before(args, kwargs) if before else None
        result = FAILED
        try:
            result = (through or original)(*args, **kwargs)
            return result
        except BaseException as error:
            # The job's traceback shows no frame of ours.
            if error.__traceback__ is not None:
                error.__traceback__ = None if through else error.__traceback__.tb_next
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
        self._undoers: dict[tuple[int, str], Callable[[], None]] = {}

    def wrap(
        self,
        owner: Any,
        name: str,
        before: Before | None = None,
        after: After | None = None,
        through: Callable[..., Any] | None = None,
    ) -> None:
        """Calls `before(args, kwargs)` and `after(what before gave, result)` around an attribute of `owner`.

        Neither may raise or be compiled: see `guarded`. `through` is called in place of a native function.
        An attribute that `owner` does not itself define is left alone.
        """
        stored = vars(owner).get(name)
        if stored is None or (id(owner), name) in self._undoers:
            return
        original = getattr(owner, name)
        hooks = [before, after, through]
        wrapper = _template(original, hooks)
        wrapper.__code__ = _WRAPPER_CODE
        functools.update_wrapper(
            wrapper, original, updated=() if isinstance(original, type) else ("__dict__",)
        )
        uncompiled(wrapper)
        replacement = staticmethod(wrapper) if isinstance(stored, staticmethod) else wrapper

        def undo(*_: Any) -> None:
            # The job may have put its own over ours. If it ever puts ours back, the next call takes it out.
            hooks[:] = undo, None, None
            if vars(owner).get(name) is replacement:
                setattr(owner, name, stored)

        self._undoers[id(owner), name] = uncompiled(undo)
        setattr(owner, name, replacement)

    def undo(self) -> None:
        for key, undo in list(self._undoers.items()):
            undo()
            self._undoers.pop(key, None)


def family(base: type) -> list[type]:
    """`base` and every class that derives from it."""
    found = [base]
    for member in found:
        children: list[type] = type.__subclasses__(member)
        found += [child for child in children if child not in found]
    return found
