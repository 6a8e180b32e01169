"""The parts of PyTorch that watch, replay or replace operators, and tensors that a profiler may trip over."""

import io
from collections import Counter
from functools import partial

import torch
from observe import mlp, next_window, note, note_survivors, noting_errors, public_functions, train, watch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

programs = public_functions(globals())


def _checkpointed(**options):
    class Recomputed(torch.nn.Sequential):
        def forward(self, x):
            return checkpoint.checkpoint(super().forward, x.requires_grad_(), **options)

    model = Recomputed(mlp(), torch.nn.Dropout())
    train(model)
    output = model(torch.ones(3, 4))
    next_window()  # so that it is recomputed in another window
    output.sum().backward()
    note("gradients", [parameter.grad for parameter in model.parameters()])
    watch(model=model, output=output)


def checkpoints():
    _checkpointed(use_reentrant=False)


def checkpoints_reentrantly():
    _checkpointed(use_reentrant=True)


def checkpoints_selectively():
    contexts = partial(checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    _checkpointed(use_reentrant=False, context_fn=contexts)


def _calls_seen(mode_class, method):
    calls = []

    def log(_self, function, _types, args=(), kwargs=None):
        calls.append(getattr(function, "__name__", ""))
        return function(*args, **(kwargs or {}))

    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with type("Logging", (mode_class,), {method: log})():
        for _ in range(8):  # enough for its steps to be the ones that switch windows
            model(torch.ones(4)).sum().backward()
            optimizer.step()
    note("calls", Counter(calls))


def trains_in_a_dispatch_mode():
    _calls_seen(TorchDispatchMode, "__torch_dispatch__")


def trains_in_a_function_mode():
    _calls_seen(TorchFunctionMode, "__torch_function__")


def counts_flops():
    with FlopCounterMode(display=False) as counter:
        train(mlp())
    note("flops", counter.get_total_flops())


def trains_on_fake_tensors():
    with FakeTensorMode():
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        output = model(torch.ones(3, 4))
        output.sum().backward()
        optimizer.step()
        next_window()
    note("shape", output.shape)
    watch(model=model, output=output)


def trains_on_the_meta_device():
    with torch.device("meta"):
        model = mlp()
        model(torch.ones(4)).sum().backward()
        next_window()
    model.to_empty(device="cpu").load_state_dict(mlp().state_dict())
    train(model)


def _with_computed_sizes(tensor, on_call):
    class Lazy(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, function, _types, args=(), kwargs=None):
            on_call(str(function))
            return function(tensor, *args[1:], **(kwargs or {}))

    return Lazy._make_wrapper_subclass(Lazy, tensor.shape, dispatch_sizes_strides_policy="sizes")


def has_a_subclass_that_computes_its_sizes():
    calls = []
    note("result", _with_computed_sizes(torch.ones(3), calls.append).sin())
    note("calls", calls)


def runs_much_python_to_give_its_sizes():
    """So that the window reaches its limit while the profiler is asking for them, as it may of a FakeTensor."""
    lines = iter(range(600_000))

    def work(_):
        for _ in lines:
            pass

    lazy = _with_computed_sizes(torch.ones(3), work)
    for _ in range(2000):
        torch.ones(1).cos()
    result = lazy.sin()
    next_window()
    note("result", result)


def converts_a_module_of_subclasses():
    model = torch.nn.Linear(4, 4, bias=False)
    model.weight = torch.nn.Parameter(TwoTensor(torch.ones(4, 4), torch.ones(4, 4)))
    with torch.no_grad():
        model(torch.ones(3, 4))
    note("converted", model.to(torch.float64).weight.a)


def swaps_tensors():
    first, second = torch.ones(3), torch.zeros(2)
    first.add(1)
    torch.utils.swap_tensors(first, second)
    note("swapped", (first, second))


def uses_jagged_tensors():
    nested = torch.nested.nested_tensor([torch.randn(2, 4), torch.randn(3, 4)], layout=torch.jagged)
    output = mlp()(nested.requires_grad_())
    output.values().sum().backward()
    next_window()
    note("result", (output.values(), nested.grad.values()))


def uses_strided_nested_tensors():
    nested = torch.nested.nested_tensor([torch.randn(2, 4), torch.randn(3, 4)])
    note("result", (nested * 2).unbind())


def uses_other_layouts():
    dense = torch.randn(4, 4).relu()
    for convert in (dense.to_sparse, dense.to_sparse_csr, dense.to_sparse_csc, dense.to_mkldnn):
        with noting_errors(convert.__name__):
            note(convert.__name__, (convert() * 2).to_dense())
        next_window()


def _drop(sparse):
    sparse.sin()
    watch(values=sparse.values())


def drops_a_coo_tensor():
    _drop(torch.eye(4).to_sparse())


def drops_a_csr_tensor():
    _drop(torch.eye(4).to_sparse_csr())


def passes_unusual_arguments():
    note("large", torch.zeros(2, dtype=torch.uint64).fill_(2**63 + 5))
    note("not finite", torch.ones(2).add(float("nan")).clamp(max=float("inf")))
    note("complex", torch.ones(2) * 1j)
    note("long list", torch.cat([torch.ones(1)] * 300))
    note("optional list", torch.ones(2, 2)[None, :, torch.tensor([1])])
    with torch.profiler.record_function('a "name"\\ with\nanything: é'):
        note("named", torch.ones(1))
    next_window()


def fails_in_an_operator():
    with noting_errors("product"):
        torch.ones(2, 3) @ torch.ones(2, 3)
    with noting_errors("backward"):
        output = torch.ones(2, requires_grad=True).exp()
        output.add_(1).sum().backward()


def detects_anomalies():
    with noting_errors("backward"), torch.autograd.detect_anomaly():
        torch.zeros(1, requires_grad=True).sqrt().mul(0).sum().backward()


def frees_activations_during_backward():
    first = torch.randn(4, requires_grad=True).clone()
    first.register_hook(lambda _: note_survivors("in the backward pass"))
    later = first.exp().exp()
    watch(later=later)
    loss = later.sin().sum()
    del later
    loss.backward()


def takes_over_a_gradients_memory():
    """Autograd copies a gradient if anything else refers to it."""
    weight, addresses = torch.ones(4, requires_grad=True), []
    weight.register_hook(lambda gradient: addresses.append(gradient.data_ptr()))
    (weight * torch.randn(4)).sum().backward()
    note("taken over", addresses == [weight.grad.data_ptr()])


def has_its_own_autograd_function():
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            watch(context=context)
            return x**3

        @staticmethod
        def backward(context, gradient):
            return 3 * context.saved_tensors[0] ** 2 * gradient

    x = torch.randn(3, requires_grad=True)
    (slope,) = torch.autograd.grad(Cube.apply(x).sum(), x, create_graph=True)
    note("second derivative", torch.autograd.grad(slope.sum(), x))


def has_its_own_operator():
    @torch.library.custom_op("differential::scale", mutates_args=())
    def scale(x: torch.Tensor, name: str, sizes: list[int]) -> torch.Tensor:
        return x * len(name) * sum(sizes)

    x = torch.ones(3)
    note("result", scale(x, 'a "name"', [1, 2]))
    watch(x=x)


def steps_in_the_backward_pass():
    model = mlp()
    for parameter in model.parameters():
        optimizer = torch.optim.SGD([parameter], lr=0.1)
        parameter.register_post_accumulate_grad_hook(lambda _, optimizer=optimizer: optimizer.step())
    for _ in range(3):
        model(torch.ones(4)).sum().backward()
    note("weights", model.state_dict())


def has_global_optimizer_hooks():
    from torch.optim.optimizer import register_optimizer_step_post_hook

    model, calls = mlp(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with register_optimizer_step_post_hook(lambda stepped, *_: calls.append(stepped is optimizer)):
        train(model, optimizer)
    once = register_optimizer_step_post_hook(lambda *_: once.remove())
    train(model, optimizer)
    note("calls", sum(calls))


def uses_mixed_precision():
    model = mlp()
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu")
    for _ in range(3):
        with torch.autocast("cpu"):
            loss = model(torch.randn(3, 4)).float().mean()
            next_window()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    note("weights", model.state_dict())


def switches_windows_in_inference_mode():
    model = mlp()
    with torch.inference_mode():
        next_window()
        note("inside", (model(torch.ones(4)), torch.is_inference_mode_enabled()))
    note("outside", (model(torch.ones(4)), torch.is_inference_mode_enabled()))


def averages_and_parametrizes():
    model = mlp()
    torch.nn.utils.parametrizations.weight_norm(model[0])
    average = torch.optim.swa_utils.AveragedModel(model)
    train(model)
    average.update_parameters(model)
    note("average", average(torch.ones(4)))
    watch(model=model, average=average)


def transforms_functions():
    model, x = mlp(), torch.randn(3, 4)

    def loss(weights, row):
        return torch.func.functional_call(model, weights, row).square().sum()

    weights = dict(model.named_parameters())
    note("per sample", torch.vmap(torch.func.grad(loss), (None, 0))(weights, x))
    note("hessian", torch.func.hessian(partial(loss, weights))(x[0]))
    note("functional", torch.func.functionalize(lambda t: t.clone().view(-1).add_(1))(x))
    watch(model=model, x=x)


def scripts():
    scripted = torch.jit.script(mlp())
    train(scripted, steps=4)
    saved = io.BytesIO()
    torch.jit.save(scripted, saved)
    note("loaded", torch.jit.load(io.BytesIO(saved.getvalue()))(torch.ones(4)))
    watch(scripted=scripted)


def traces_with_jit():
    traced = torch.jit.trace(mlp(), torch.ones(3, 4))
    note("operators", [node.kind() for node in traced.inlined_graph.nodes()])
    train(traced)


def traces_with_fx():
    traced = torch.fx.symbolic_trace(mlp())
    note("code", traced.code)
    train(traced)
    watch(traced=traced)


def traces_with_symbolic_shapes():
    graph = make_fx(lambda x: torch.cat([x, x]).view(-1).sum() * x.shape[0], tracing_mode="symbolic")
    traced = graph(torch.ones(3, 4))
    next_window()
    note("code", traced.code)
    note("another size", traced(torch.ones(5, 4)))


def traces_a_step():
    weight = torch.ones(3, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)

    def steps(gradient):
        weight.grad = gradient
        for _ in range(8):
            optimizer.step()

    note("code", make_fx(steps)(torch.ones(3)).code)


def exports():
    for strict in (False, True):
        shapes = ({0: torch.export.Dim("batch")},)
        exported = torch.export.export(mlp(), (torch.ones(3, 4),), dynamic_shapes=shapes, strict=strict)
        next_window()
        note("graph", (exported.graph_module.code, str(exported.range_constraints)))
        note("result", exported.module()(torch.ones(5, 4)))


def names_a_range_around_steps():
    with torch.profiler.record_function("epoch"):
        train(mlp())
    train(mlp())


def profiles_itself():
    model, counts = mlp(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def ready(profile):
        counts.append(sorted((row.key, row.count) for row in profile.key_averages()))

    schedule = torch.profiler.schedule(wait=1, warmup=1, active=2, repeat=2)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=ready, record_shapes=True) as profile:
        for _ in range(8):
            model(torch.ones(4)).sum().backward()
            optimizer.step()
            profile.step()
    next_window()
    note("counts", counts)


def profiles_itself_the_old_way():
    with torch.autograd.profiler_legacy.profile() as profile:
        torch.ones(3).sum()
    next_window()
    note("operators", [event.name for event in profile.function_events])


def reads_a_data_pipe():
    """Its iterators take another path under a profiler."""
    from torch.utils.data.datapipes.iter import IterableWrapper

    for batch in torch.utils.data.DataLoader(IterableWrapper(range(4)).map(float), batch_size=2):
        next_window()
        note("batch", batch)
