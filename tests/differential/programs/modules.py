"""PyTorch's own samples of every module, each put through what users do to a module."""

import contextlib
import copy
import io
import pickle
from functools import partial

import torch
from observe import note, note_survivors, noting_errors, watch
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map_only


def programs():
    for info in module_db:
        for training in (True, False) if info.train_and_eval_differ else (True,):
            samples = info.module_inputs_func(
                info, device="cpu", dtype=torch.float32, requires_grad=True, training=training
            )
            for number, sample in enumerate(samples):
                if sample.forward_input is not None:
                    name = f"{info.name}/{'train' if training else 'eval'}{number}"
                    yield name, partial(use, info.module_cls, sample, training)


def use(module_class, sample, training):
    given = copy.deepcopy(sample.constructor_input)
    module = module_class(*given.args, **given.kwargs).to(torch.float32).train(training)
    call(module, sample, "first")
    note("state", module.state_dict())

    clone = copy.deepcopy(module)
    call(clone, sample, "copy")
    watch(copy=clone)
    del clone
    note_survivors("after deleting a copy")

    with noting_errors("pickling"):
        call(pickle.loads(pickle.dumps(module)), sample, "unpickled")
    saved = io.BytesIO()
    torch.save(module.state_dict(), saved)

    for label, conversion in (("in place", contextlib.nullcontext), ("by swapping", swapping)):
        with noting_errors(label), conversion():
            note(f"converted {label}", module.to(torch.float64).state_dict())
            module.to(torch.float32)
            module.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
            call(module, sample, f"loaded {label}")
    watch(module=module)


def call(module, sample, label):
    def fresh(tensor):
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    args, kwargs = tree_map_only(
        torch.Tensor, fresh, (sample.forward_input.args, sample.forward_input.kwargs)
    )
    output = module(*args, **kwargs)
    inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    outputs = [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)]
    if any(tensor.requires_grad for tensor in outputs):
        sum(tensor.sum() for tensor in outputs if tensor.requires_grad).backward()
    note(label, (output, [tensor.grad for tensor in (*inputs, *module.parameters()) if tensor.is_leaf]))
    watch(**{f"{label} tensor {number}": tensor for number, tensor in enumerate(inputs + outputs)})
    del args, kwargs, output, inputs, outputs
    note_survivors(f"after the call: {label}")


@contextlib.contextmanager
def swapping():
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        yield
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
