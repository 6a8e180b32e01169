"""Naming the job's layers as they are called, such as `Net.head (Linear)`, while holding none of them."""

from __future__ import annotations

from typing import Any

from ..hooks.identity import ById, remember


class LayerNames:
    """`sublayers` is the attribute in which a layer keeps its children by name."""

    def __init__(self, sublayers: str) -> None:
        self._sublayers = sublayers
        self._names: ById[str] = {}

    def of(self, layer: Any) -> str:
        """The first layer of a model to be called gives its name to the rest."""
        hooks = _hook_table(layer)
        if hooks is None:
            return type(layer).__name__
        if id(hooks) not in self._names:
            self._name_model(layer)
        return self._names[id(hooks)][0]

    def _name_model(self, root: Any) -> None:
        pending = [(root, type(root).__name__)]
        for layer, path in pending:
            hooks = _hook_table(layer)
            if hooks is not None and id(hooks) not in self._names:
                remember(self._names, hooks, path if layer is root else f"{path} ({type(layer).__name__})")
                children = vars(layer).get(self._sublayers, {})
                pending += [(child, f"{path}.{key}") for key, child in children.items()]


def _hook_table(layer: Any) -> Any:
    """It lives as long as the layer, and in both frameworks the hooks' own handles refer to it weakly."""
    return None if layer is None else vars(layer).get("_forward_pre_hooks")
