import pytest

from opprofd.analysis.classify.phases import phase_of
from opprofd.analysis.window.stacks import Frame

SITE = "/env/lib/python3.11/site-packages/"
CALL = "torch/nn/modules/module.py:Module._call_impl"
LOADER = "torch/utils/data/dataloader.py:__next__"
STEP = "torch/optim/optimizer.py:wrapper"
BACKWARD = "torch/_tensor.py:Tensor.backward"
ALL_REDUCE = "torch/distributed/distributed_c10d.py:all_reduce"
EVALUATE = "transformers/trainer.py:Trainer.evaluate"
DYNAMO = "torch/_dynamo/convert_frame.py:_compile"
JAX_GRAD = "jax/_src/api.py:value_and_grad.<locals>.value_and_grad_f"


@pytest.mark.parametrize(
    ("calls", "phase"),
    [
        ([CALL, "torch/nn/functional.py:relu"], "forward"),
        ([LOADER, CALL], "data"),
        ([BACKWARD, "torch/utils/checkpoint.py:recompute_fn", CALL], "backward"),
        ([STEP], "optimizer"),
        ([STEP, CALL], "forward"),
        ([STEP, BACKWARD], "backward"),
        ([CALL, ALL_REDUCE], "communication"),
        (["torch/distributed/distributed_c10d.py:get_rank"], "other"),
        (["torch/distributed/checkpoint/state_dict_saver.py:save", ALL_REDUCE], "checkpoint"),
        ([LOADER, "torch/serialization.py:load"], "data"),
        ([LOADER, "multiprocessing/process.py:BaseProcess._bootstrap", "queue.py:get"], "other"),
        (["paddle/base/dygraph/tensor_patch_methods.py:backward"], "backward"),
        ([JAX_GRAD, "jax/_src/api.py:_vjp", "jax/_src/lax/lax.py:tanh"], "forward"),
        ([JAX_GRAD, "jax/_src/lax/lax.py:full_like"], "backward"),
        ([EVALUATE, LOADER], "evaluation"),
        ([EVALUATE, CALL, ALL_REDUCE], "evaluation"),
        ([EVALUATE, CALL, DYNAMO], "compile"),
        (["lightning/pytorch/loops/evaluation_loop.py:_EvaluationLoop.run", CALL], "evaluation"),
        (["lightning/pytorch/loops/evaluation_loop.py:run", "torch/serialization.py:save"], "checkpoint"),
        (["paddle/hapi/model.py:Model.eval_batch"], "evaluation"),
        ([BACKWARD, "torch/_inductor/compile_fx.py:compile_fx_backward"], "compile"),
        ([CALL, "torch/_inductor/compile_fx.py:cudagraphify.<locals>.run"], "forward"),
        ([JAX_GRAD, "jax/_src/compiler.py:backend_compile_and_load"], "compile"),
        ([], "other"),
    ],
)
@pytest.mark.parametrize("site", [SITE, "/src/pytorch/", ""])
def test_the_phase_follows_from_library_frames(calls, phase, site):
    stack = tuple(Frame(call.split(":")[1], site + call.split(":")[0], 1) for call in calls)
    assert phase_of(stack) == phase


@pytest.mark.parametrize("name", ["forward", "backward", "step", "save_checkpoint", "all_reduce", "__next__"])
def test_the_users_names_decide_nothing(name):
    assert phase_of((Frame(name, "/w/mytorch/optim/optimizer.py", 1),)) == "other"


def test_importing_a_library_is_no_phase_but_the_users_module_may_train_on_import():
    importing = (Frame("<module>", "/w/main.py", 1), Frame("_load", "<frozen importlib._bootstrap>", 1))
    step = Frame("wrapper", SITE + "torch/optim/optimizer.py", 1)
    assert phase_of((*importing, Frame("<module>", SITE + "torch/optim/adam.py", 1), step)) == "other"
    assert phase_of((*importing, Frame("<module>", "/w/train.py", 1), step)) == "optimizer"


def test_what_a_new_optimizer_imports_is_no_optimizer_step():
    making = (Frame("<module>", "/w/main.py", 1), Frame("Adam.__init__", SITE + "torch/optim/adam.py", 1))
    finding = (*making, Frame("_find_and_load", "<frozen importlib._bootstrap>", 1))
    assert phase_of(finding) == "other"
    assert phase_of((*finding, Frame("<module>", SITE + "sympy/__init__.py", 1))) == "other"
