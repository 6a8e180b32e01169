"""JAX: XLA compiles the operators away, so a stack shows only the class of a kernel."""

import re

from opprofd.analysis.frameworks.labels import EXECUTOR, Kind, Label, identifier_at, snake_case

_LIBRARIES = ("libjax_common.", "xla_extension.")
_FUSION = Label(Kind.ROUTINE, "xla::fusion")
_CPU_RUNTIME = "_ZN3xla3cpu"
_CONTROL_FLOW = ("WhileThunk", "CallThunk", "ConditionalThunk", "ThunkExecutor")
_CLASS_OF_THUNK = {"kernel": "fusion"}
# Work that a thunk hands to the thread pool has no thunk on its stack.
_POOL_WORK = (
    (re.compile(r"_ZN?K?3xla3cpu(6Worker11ParallelizeINS0_)?6Kernel"), _FUSION),
    (re.compile(r"_ZN?K?5Eigen.*TensorImagePatchOp"), Label(Kind.ROUTINE, "xla::convolution")),
    (re.compile(r"_ZN?K?5Eigen.*TensorContraction|dnnl_sgemm"), Label(Kind.ROUTINE, "xla::dot")),
    (re.compile(r"_ZN?K?(3ynn|6slinky)"), Label(Kind.ROUTINE, "xla::ynn_fusion")),
    (re.compile(r"_ZN?K?(4llvm|4mlir|3xla15HloPassPipeline)"), Label(Kind.AREA, "(compiling)")),
    (re.compile(r"_ZN5Eigen15ThreadPoolTempl"), Label(Kind.AREA, EXECUTOR)),
)


def label_generated_code(file_name: str) -> Label | None:
    """In a process that maps this file, the meaning of code that is in no file and has no caller in sight.

    XLA's kernels keep their buffers on the stack, which can be more than a snapshot holds.
    """
    return _FUSION if file_name.startswith(_LIBRARIES) else None


def label_symbol(symbol: str, file_name: str) -> Label | None:
    if not file_name.startswith(_LIBRARIES):
        return None
    if symbol.startswith(_CPU_RUNTIME):
        name, rest = identifier_at(symbol, len(_CPU_RUNTIME))
        if name in _CONTROL_FLOW:
            return Label(Kind.AREA, EXECUTOR)
        if name.endswith("Thunk") and name != "Thunk" and "Execute" in rest:
            thunk = snake_case(name.removesuffix("Thunk").removeprefix("Small"))
            return Label(Kind.OPERATOR, f"xla::{_CLASS_OF_THUNK.get(thunk, thunk)}")
    return next((label for pattern, label in _POOL_WORK if pattern.match(symbol)), None)
