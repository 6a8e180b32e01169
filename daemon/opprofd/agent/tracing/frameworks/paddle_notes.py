"""The shapes and dtypes of Paddle's operators, which its profiler does not record."""

from __future__ import annotations

import functools
from time import time_ns
from types import BuiltinFunctionType
from typing import Any, Callable

from ..hooks.identity import ById, remember
from ..hooks.patches import Patches

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "pow", "mod", "matmul")
_TENSOR_METHODS = [f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r")]
_TENSOR_METHODS += ["__gt__", "__ge__", "__lt__", "__le__", "_getitem_dygraph", "clone"]
_MOST_INPUTS = 32


class CallNotes:
    """In dynamic mode: when each operator was called and with what, and when its gradient was computed."""

    def __init__(self, paddle: Any, guarded: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        self.calls: list[tuple[int, int, str, list[list[int]], list[str]]] = []
        """Each one's start, end, function, shapes and dtypes."""
        self.gradients: list[tuple[int, int]] = []
        """A time inside a gradient node, and the index of the call that made the node."""
        self._paddle = paddle
        self._tensor = paddle.Tensor
        self._guarded = guarded
        self._open = True
        self._on_gradient = guarded(self._note_gradient)

    def watch(self, patches: Patches) -> None:
        before, after = self._guarded(self._before), self._guarded(self._after)
        operators = self._paddle._C_ops
        for name, function in list(vars(operators).items()):
            if isinstance(function, BuiltinFunctionType) and not name.endswith(("_grad", "_grad_")):
                patches.wrap(operators, name, functools.partial(before, name), after)
        for name in _TENSOR_METHODS:
            patches.wrap(self._tensor, name, functools.partial(before, name), after)

    def close(self) -> None:
        self._open = False

    def _before(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        shapes, dtypes = [], []
        for argument in (*args, *kwargs.values()):
            for value in argument[:_MOST_INPUTS] if isinstance(argument, (list, tuple)) else (argument,):
                if isinstance(value, self._tensor):
                    shapes.append(list(value.shape))
                    dtypes.append(value.dtype.name)
        return time_ns(), name, shapes, dtypes

    def _after(self, begun: tuple[Any, ...] | None, result: Any) -> None:
        if begun is None or not self._open:
            return
        start_ns, name, shapes, dtypes = begun
        self.calls.append((start_ns, time_ns(), name, shapes, dtypes))
        # A hook on an output runs inside the node that made it. One on a leaf would stay for good.
        for output in result[:_MOST_INPUTS] if isinstance(result, (list, tuple)) else (result,):
            if isinstance(output, self._tensor) and not output.stop_gradient and not output.is_leaf:
                output._register_grad_hook(functools.partial(self._on_gradient, len(self.calls) - 1))

    def _note_gradient(self, call: int, _gradient: Any) -> None:
        if self._open:
            self.gradients.append((time_ns(), call))


class ProgramNotes:
    """In static mode: which programs ran, and when."""

    def __init__(self) -> None:
        self.programs: list[list[dict[str, Any]]] = []
        self.runs: list[tuple[int, int, int]] = []
        """An index into `programs`, a start and an end."""
        self._indices: ById[int] = {}

    def add(self, program: Any, start_ns: int, end_ns: int) -> None:
        if id(program) not in self._indices:
            self.programs.append(_describe(program))
            remember(self._indices, program, len(self.programs) - 1)
        self.runs.append((self._indices[id(program)][0], start_ns, end_ns))


def _describe(program: Any) -> list[dict[str, Any]]:
    """A program's operators in order. Values are numbered, to pair gradients with their forward."""
    program = getattr(program, "_program", None) or program  # a CompiledProgram
    numbers: dict[int, int] = {}
    described = []
    for operator in program.global_block().ops if hasattr(program, "global_block") else ():
        if not hasattr(operator, "operands_source"):  # the old representation
            return []
        inputs = [value for value in operator.operands_source() if value.initialized()]
        outputs = [value for value in operator.results() if value.initialized()]
        tensors = [value for value in inputs if value.is_dense_tensor_type()]
        described.append(
            {
                "name": operator.name(),
                "shapes": [list(value.shape) for value in tensors],
                "dtypes": [value.dtype.name for value in tensors],
                "values": [numbers.setdefault(value.hash(), len(numbers)) for value in inputs + outputs],
                # Every other entry is a line of source, which must not leave the job.
                "callstack": [entry for entry in operator.callstack if entry.startswith('  File "')],
            }
        )
    return described
