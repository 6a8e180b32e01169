"""JAX: XLA compiles the operators away, so a stack shows only the class of a kernel."""

import re

from opprofd.analysis.classify.labels import COMPILING, EXECUTOR, Label, LabelKind, identifier_at, snake_case
from opprofd.analysis.classify.rules import PACKAGE, Activity, Fallback, Mark, Phase, Rule

INSTALLATION = "jax", (b"/jaxlib/",), "jax"
RULES = (
    Rule(Mark.LIBRARY, PACKAGE, "jax|jaxlib|flax|optax|orbax"),
    Rule(Mark.LIBRARY, "(jax/_src|optax/_src|flax/(linen|core|nnx))/.*"),
    Rule(Phase.COMPILE, r"jax/_src/compiler\.py"),
    # Tracing and lowering. A call that misses jit's cache also runs the program, so only its parts are listed.
    Rule(Phase.COMPILE, r"jax/_src/pjit\.py", "_create_pjit_jaxpr|_trace_for_jit|_resolve_and_lower"),
    Rule(Phase.COMPILE, r"jax/_src/interpreters/pxla\.py", "compile|lower_sharding_computation"),
    Rule(Phase.COMPILE, r"jax/_src/interpreters/mlir\.py", "lower_jaxpr_to_module"),
    Rule(Phase.CHECKPOINT, r"orbax/checkpoint/.*|flax/(training/checkpoints|serialization)\.py"),
    Rule(Phase.DATA, "grain/_src/.*"),
    Rule(Phase.BACKWARD, r"jax/_src/interpreters/ad\.py", r"backward_pass\d?"),
    Rule(Phase.FORWARD, r"flax/linen/module\.py", "apply|wrapped_module_method"),
    Rule(Phase.COMMUNICATION, r"jax/experimental/multihost_utils\.py"),
    Rule(Fallback(Phase.OPTIMIZER), r"optax/(?!losses/).*|jax/example_libraries/optimizers\.py"),
    Rule(Fallback(Phase.FORWARD), "optax/losses/.*"),
    Rule(Fallback(Phase.FORWARD), r"jax/_src/(api|interpreters/ad)\.py", "_?vjp|linearize"),
    # What jax.grad does around its forward pass: seeding the gradient, and freeing what was saved for it.
    Rule(Fallback(Phase.BACKWARD), r"jax/_src/api\.py", "value_and_grad_f"),
    Rule(Activity.GPU_SYNC, "jax/.*", "block_until_ready"),
    Rule(Activity.FRAMEWORK, "(jax|jaxlib|flax|optax)/.*"),
)

_LIBRARIES = ("libjax_common.", "xla_extension.")
_FUSION = Label(LabelKind.ROUTINE, "xla::fusion")
_CPU_RUNTIME = "_ZN3xla3cpu"
_CONTROL_FLOW = ("WhileThunk", "CallThunk", "ConditionalThunk", "ThunkExecutor")
_CLASS_OF_THUNK = {"kernel": "fusion"}
# Work that a thunk hands to the thread pool has no thunk on its stack.
_POOL_WORK = (
    (re.compile(r"_ZN?K?3xla3cpu(6Worker11ParallelizeINS0_)?6Kernel"), _FUSION),
    (re.compile(r"_ZN?K?5Eigen.*TensorImagePatchOp"), Label(LabelKind.ROUTINE, "xla::convolution")),
    (re.compile(r"_ZN?K?5Eigen.*TensorContraction|dnnl_sgemm"), Label(LabelKind.ROUTINE, "xla::dot")),
    (re.compile(r"_ZN?K?(3ynn|6slinky)"), Label(LabelKind.ROUTINE, "xla::ynn_fusion")),
    (re.compile(r"_ZN?K?(4llvm|4mlir|3xla15HloPassPipeline)"), Label(LabelKind.AREA, COMPILING)),
    (re.compile(r"_ZN5Eigen15ThreadPoolTempl"), Label(LabelKind.AREA, EXECUTOR)),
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
            return Label(LabelKind.AREA, EXECUTOR)
        if name.endswith("Thunk") and name != "Thunk" and "Execute" in rest:
            thunk = snake_case(name.removesuffix("Thunk").removeprefix("Small"))
            return Label(LabelKind.OPERATOR, f"xla::{_CLASS_OF_THUNK.get(thunk, thunk)}")
    return next((label for pattern, label in _POOL_WORK if pattern.match(symbol)), None)
