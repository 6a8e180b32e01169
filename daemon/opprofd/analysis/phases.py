"""The part of a training step that a stack is in, told from libraries' frames, never the user's names."""

import re
from functools import lru_cache

from opprofd.analysis.stacks import Frame, Stack
from opprofd.analysis.user_code import IMPORT_MACHINERY, is_user_file

FORWARD = "forward"
BACKWARD = "backward"
OPTIMIZER = "optimizer"
DATA = "data"
COMMUNICATION = "communication"
CHECKPOINT = "checkpoint"
OTHER_PHASE = "other"

_ANY = ".*"
_LIGHTNING = r"(lightning/(pytorch|fabric)|pytorch_lightning|lightning_fabric)"
# A phase, a file from its package on, and functions without their class, which Python before 3.11 leaves out.
_Rule = tuple[str, str, str]

# The outermost of these frames decides: a transform that a loader calls is data, though it is a module, and
# the forward pass that a backward pass runs again is backward.
_FIRM: tuple[_Rule, ...] = (
    (CHECKPOINT, r"torch/serialization\.py|torch/distributed/checkpoint/.*|safetensors/\w+\.py", _ANY),
    (CHECKPOINT, r"torch/(nn/modules/module|optim/optimizer)\.py", "state_dict|load_state_dict"),
    (CHECKPOINT, r"paddle/(framework|static)/io\.py|paddle/distributed/(flex_)?checkpoint/.*", _ANY),
    (CHECKPOINT, r"orbax/checkpoint/.*|flax/(training/checkpoints|serialization)\.py", _ANY),
    (CHECKPOINT, r"numpy/lib/_?npyio(_impl)?\.py", "save|savez|savez_compressed"),
    (CHECKPOINT, r"transformers/trainer\.py", "_save_checkpoint|save_model|_load_from_checkpoint"),
    (CHECKPOINT, r"transformers/modeling_utils\.py", "save_pretrained"),
    (CHECKPOINT, r"accelerate/accelerator\.py", "save_state|load_state|save_model"),
    (CHECKPOINT, rf"{_LIGHTNING}/(trainer/trainer|fabric)\.py", "save_checkpoint|save"),
    (CHECKPOINT, r"deepspeed/runtime/engine\.py", "save_checkpoint|load_checkpoint"),
    (DATA, r"torch/utils/data/.*|torchdata/.*|paddle/(io|fluid/dataloader)/.*", _ANY),
    (DATA, r"accelerate/data_loader\.py|datasets/(arrow|iterable)_dataset\.py", _ANY),
    (DATA, r"tensorflow/python/data/.*|grain/_src/.*|nvidia/dali/.*|webdataset/\w+\.py", _ANY),
    (DATA, r"torchvision/(transforms|io)/.*|paddle/vision/transforms/.*", _ANY),
    (DATA, r"transformers/trainer\.py", "get_batch_samples|_prepare_inputs"),
    (DATA, rf"{_LIGHTNING}/(loops/fetchers|utilities/combined_loader)\.py", _ANY),
    (DATA, rf"{_LIGHTNING}/strategies/strategy\.py", "batch_to_device"),
    (
        BACKWARD,
        r"torch/(_tensor|tensor|autograd/__init__|autograd/graph)\.py",
        "backward|grad|_engine_run_backward",
    ),
    (BACKWARD, r"paddle/(base|fluid)/dygraph/\w+\.py|paddle/autograd/backward_mode\.py", "backward|grad"),
    (BACKWARD, r"jax/_src/interpreters/ad\.py", r"backward_pass\d?"),
    (BACKWARD, r"accelerate/accelerator\.py|deepspeed/runtime/engine\.py", "backward"),
    (FORWARD, r"torch/nn/modules/module\.py", "_call_impl|_wrapped_call_impl"),
    (FORWARD, r"paddle/(nn/layer|fluid/dygraph)/layers\.py", "__call__|_dygraph_call_func"),
    (FORWARD, r"flax/linen/module\.py", "apply|wrapped_module_method"),
)
# These count only where no firm frame is, and the innermost decides: an optimizer's step may call a closure
# that runs the whole forward and backward pass, as it always does under Lightning.
_LOOSE: tuple[_Rule, ...] = (
    (OPTIMIZER, r"torch/optim/.*|torch/(cuda/)?amp/grad_scaler\.py|torch/nn/utils/clip_grad\.py", _ANY),
    (OPTIMIZER, r"torch/distributed/optim/.*|accelerate/(optimizer|scheduler)\.py", _ANY),
    (OPTIMIZER, r"torch/nn/modules/module\.py", "zero_grad"),
    (OPTIMIZER, r"paddle/optimizer/.*|paddle/nn/clip\.py|paddle/amp/grad_scaler\.py", _ANY),
    (OPTIMIZER, r"optax/(?!losses/).*|jax/example_libraries/optimizers\.py", _ANY),
    (OPTIMIZER, r"deepspeed/runtime/engine\.py", "step"),
    (FORWARD, r"torch/nn/functional\.py|paddle/nn/functional/.*|optax/losses/.*", _ANY),
    (FORWARD, r"jax/_src/(api|interpreters/ad)\.py", "_?vjp|linearize"),
    (FORWARD, r"transformers/trainer\.py", "compute_loss"),
    (FORWARD, rf"{_LIGHTNING}/strategies/strategy\.py", "(training|validation|test|predict)_step"),
    (BACKWARD, rf"{_LIGHTNING}/strategies/strategy\.py", "backward"),
    (OTHER_PHASE, rf"{_LIGHTNING}/loops/optimization/automatic\.py", "closure"),
)
# A collective is communication wherever it is called from, except as a part of saving or loading.
_COLLECTIVE: tuple[_Rule, ...] = (
    (
        COMMUNICATION,
        r"torch/distributed/(distributed_c10d|_functional_collectives)\.py",
        r"(?!_?(get|is)_).*",
    ),
    (COMMUNICATION, r"torch/distributed/c10d_logger\.py", "wrapper"),
    (COMMUNICATION, r"torch/nn/parallel/distributed\.py", "_distributed_broadcast_coalesced"),
    (COMMUNICATION, r"paddle/distributed/communication/.*|horovod/\w+/mpi_ops\.py", _ANY),
    (COMMUNICATION, r"jax/experimental/multihost_utils\.py|deepspeed/comm/.*", _ANY),
)
_RULES = [
    [(phase, re.compile(rf"(?:^|/)(?:{file})$"), re.compile(function)) for phase, file, function in rules]
    for rules in (_FIRM, _LOOSE, _COLLECTIVE)
]


@lru_cache(maxsize=2048)
def phase_of(stack: Stack) -> str:
    firm = loose = collective = None
    for frame in own_frames(stack):
        if frame.function == "<module>" and _is_being_imported(frame, stack):
            break
        if phases := _phases_of_function(frame.file, frame.function):
            firm, loose, collective = firm or phases[0], phases[1] or loose, collective or phases[2]
    if firm in (CHECKPOINT, DATA):
        return firm
    return collective or firm or loose or OTHER_PHASE


def own_frames(stack: Stack) -> Stack:
    """Without those that a forked process inherited, which show what its parent was doing at the time."""
    for depth in range(len(stack) - 1, 0, -1):
        if _begins_process(stack[depth]):
            return stack[depth:]
    return stack


def _is_being_imported(module: Frame, stack: Stack) -> bool:
    """Importing torch.optim is no optimizer step. The user's module may well train as it is imported."""
    if is_user_file(module.file):
        return False
    depth = stack.index(module)
    return depth > 0 and stack[depth - 1].file.startswith(IMPORT_MACHINERY)


def _begins_process(frame: Frame) -> bool:
    return frame.function.endswith("_bootstrap") and frame.file.endswith("multiprocessing/process.py")


@lru_cache(maxsize=8192)
def _phases_of_function(file: str, function: str) -> tuple[str | None, ...]:
    """Its firm, loose and collective phase, or nothing if it has none."""
    name = function.rpartition(".")[2]
    phases = tuple(
        next((phase for phase, functions in rules if functions.fullmatch(name)), None)
        for rules in _rules_of_file(file)
    )
    return phases if any(phases) else ()


@lru_cache(maxsize=2048)
def _rules_of_file(file: str) -> list[list[tuple[str, re.Pattern[str]]]]:
    return [
        [(phase, functions) for phase, files, functions in rules if files.search(file)] for rules in _RULES
    ]
