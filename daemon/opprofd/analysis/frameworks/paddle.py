"""Paddle: dynamic graphs call a C++ function for each operator, static ones only its `phi` kernel."""

import re

from opprofd.analysis.frameworks.labels import (
    AUTOGRAD,
    EXECUTOR,
    PYTHON,
    Kind,
    Label,
    identifier_at,
    row_of_file,
    snake_case,
)

_API = "_ZN6paddle12experimental"
_GRAD_NODE = re.compile(r"(\w+Grad)Node(?:Final|Compat)?")
# The registry's entry point for a kernel holds the kernel's address as a template argument.
_REGISTERED_KERNEL = re.compile(r"_ZN3phi10KernelImplI.*?XadL_ZNS_(?:6fusion|2sr|6sparse)?")
_KERNEL_VARIANT = re.compile(r"(?:Raw|Dense|Strided|Stride|Infer|WithXShape)(?=Grad$|$)")
_KERNEL_OPERATORS = {"conv": "conv2d", "conv_grad": "conv2d_grad", "adam": "adam_", "adamw": "adamw_"}
_KERNEL_OPERATORS |= {"sgd": "sgd_", "momentum": "momentum_", "pool": "pool2d", "pool_grad": "pool2d_grad"}
_AREAS = {
    "_ZN3egr11RunBackwardE": Label(Kind.AREA, AUTOGRAD),
    "_ZN6paddle9framework20PhiKernelInstruction3RunE": Label(Kind.AREA, "(unnamed operator)"),
    "_ZN6paddle9framework14PirInterpreter": Label(Kind.AREA, EXECUTOR),
    "_ZN6paddle9framework18ProgramInterpreter": Label(Kind.AREA, EXECUTOR),
    "_ZN6paddle9framework15ThreadPoolTempl": Label(Kind.AREA, EXECUTOR),
}


def label_symbol(symbol: str, file_name: str) -> Label | None:
    if operator := _dynamic_operator(symbol):
        return Label(Kind.OPERATOR, operator)
    if kernel := _kernel(symbol):
        return Label(Kind.ROUTINE, kernel)
    return next((label for prefix, label in _AREAS.items() if symbol.startswith(prefix)), None)


def label_file(name: str) -> Label | None:
    if name == "libpaddle.so":  # its operators and executors are all exported, and most of the rest is glue
        return Label(Kind.BINDING, PYTHON)
    return Label(Kind.CORE, row_of_file(name)) if name.startswith("libphi") else None


def _dynamic_operator(symbol: str) -> str | None:
    if symbol.startswith(_API):
        name, rest = identifier_at(symbol, len(_API))
        return name.removesuffix("_impl") if name.islower() and rest.startswith("E") else None
    if symbol.startswith("_ZN"):
        name, rest = identifier_at(symbol, len("_ZN"))
        node = _GRAD_NODE.fullmatch(name)
        return snake_case(node[1]) if node and rest.startswith("clE") else None  # cl is operator()
    if symbol.startswith("_Z"):
        name, _ = identifier_at(symbol, len("_Z"))
        return name.removesuffix("_ad_func") if name.endswith("_ad_func") else None
    return None


def _kernel(symbol: str) -> str | None:
    if not symbol.startswith("_ZN3phi"):
        return None
    registered = _REGISTERED_KERNEL.match(symbol)
    name, rest = identifier_at(symbol, registered.end() if registered else len("_ZN3phi"))
    name = "AddKernel" if name == "AddFunctor" else name  # its kernel ends in a jump, and leaves no frame
    if not name.endswith("Kernel") or not rest.startswith("I"):
        return None
    operator = snake_case(_KERNEL_VARIANT.sub("", name.removesuffix("Kernel"))).removeprefix("reduce_")
    return _KERNEL_OPERATORS.get(operator, operator)
