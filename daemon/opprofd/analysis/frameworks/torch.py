"""PyTorch: every dispatched call passes through `at::_ops::<operator>_<overload>::call`."""

import re
from functools import cache
from importlib.resources import files

from opprofd.analysis.frameworks.labels import AUTOGRAD, PYTHON, Kind, Label, identifier_at, row_of_file

_OPS = "_ZN2at4_ops"
_NODES = "_ZN5torch8autograd9generated"
_COLLECTIVES = "_ZN4c10d3ops12_GLOBAL__N_1"
_INDUCTOR_FILE = re.compile(r"(c[a-z2-7]{8})[a-z2-7]{42,43}(\.\w+)?\.so")
# Overloads mostly begin with a type's name, or say that the result goes into an argument.
_USUAL_OVERLOAD = re.compile(r"(?<=[a-z0-9_])_(?:[A-Z]\w*|out|grad_input)$")


def label_symbol(symbol: str, file_name: str) -> Label | None:
    if symbol.startswith(_OPS):
        name, rest = identifier_at(symbol, len(_OPS))
        if rest.startswith(("4callE", "10redispatchE")):
            return Label(Kind.OPERATOR, f"aten::{operator_name(name)}")
    elif symbol.startswith(_NODES):
        name, rest = identifier_at(symbol, len(_NODES))
        if rest.startswith("5applyE"):
            return Label(Kind.OPERATOR, name)
    elif symbol.startswith(_COLLECTIVES):
        name, _ = identifier_at(symbol, len(_COLLECTIVES))
        if name.endswith(("CPU", "CUDA")):
            return Label(Kind.OPERATOR, f"c10d::{name.removesuffix('CPU').removesuffix('CUDA')}")
    elif symbol.startswith("_ZN5torch8autograd14AccumulateGrad5applyE"):
        return Label(Kind.OPERATOR, "torch::autograd::AccumulateGrad")
    elif symbol.startswith("_ZN5torch8autograd6Engine"):
        return Label(Kind.AREA, AUTOGRAD)
    elif symbol.startswith("_ZN3c1010Dispatcher17runRecordFunctionE"):
        return Label(Kind.PRELUDE, "")
    return None


def label_file(name: str) -> Label | None:
    if name.startswith(("libtorch_python.", "libc10.")):
        return Label(Kind.BINDING, PYTHON)
    if name.startswith("libtorch_"):
        return Label(Kind.CORE, row_of_file(name))
    compiled = _INDUCTOR_FILE.fullmatch(name)  # its function is always called `kernel`
    return Label(Kind.ROUTINE, f"inductor::{compiled[1]}") if compiled else None


def operator_name(struct: str) -> str:
    """`add_` from `add__Tensor`. The table holds the names for which the rule is wrong."""
    return _exceptions().get(struct) or name_by_rule(struct)


def name_by_rule(struct: str) -> str:
    return _USUAL_OVERLOAD.sub("", struct)


@cache
def _exceptions() -> dict[str, str]:
    lines = files(__package__).joinpath("torch_overloads.txt").read_text().splitlines()
    rows = (line.split() for line in lines if not line.startswith("#"))
    return {
        f"{name}_{overload}".removesuffix("_-"): name for name, *overloads in rows for overload in overloads
    }
