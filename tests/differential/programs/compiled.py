"""torch.compile: the same results, from the same graphs, compiled as often."""

import contextlib

import torch
import torch._inductor.config
from observe import mlp, next_window, note, note_survivors, public_functions, train, watch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters

programs = public_functions(globals())
torch._inductor.config.cpp_cache_precompile_headers = False  # which pays only for many kernels


@contextlib.contextmanager
def _counting(backend="aot_eager"):
    torch.compiler.reset()
    counters.clear()
    counter = CompileCounterWithBackend(backend)
    yield counter
    next_window()
    note("graphs, operators, breaks", (counter.frame_count, counter.op_count, len(counters["graph_break"])))


def inductor():
    with _counting("inductor") as backend:
        model = mlp()
        train(torch.compile(model, backend=backend, fullgraph=True))
    watch(model=model)


def recompiles_for_new_shapes():
    with _counting() as backend:
        model = torch.compile(mlp(), backend=backend)
        for rows in (2, 3, 4, 1):
            output = model(torch.ones(rows, 4))
            next_window()
            note(f"{rows} rows", output)


def breaks_the_graph():
    def forward(x):
        hidden = x.sin()
        print("between")
        return hidden.cos() if hidden.sum() > 0 else hidden

    with _counting() as backend:
        compiled = torch.compile(forward, backend=backend)
        for _ in range(3):
            x = torch.ones(3)
            output = compiled(x)
            watch(x=x)
            del x
            next_window()
            note_survivors("after the call")
            note("output", output)


def compiles_the_optimizer():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    with _counting() as backend:
        optimizer.step = torch.compile(optimizer.step, backend=backend)
        train(model, optimizer)


def compiles_the_whole_step():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(batches):
        model(next(batches)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    with _counting() as backend:
        compiled = torch.compile(step, backend=backend)
        batches = iter(torch.utils.data.DataLoader(torch.randn(6, 4), batch_size=2))
        for _ in range(3):
            compiled(batches)
            next_window()
    note("weights", model.state_dict())


def compiles_named_ranges():
    def forward(x):
        with torch.profiler.record_function("block"):
            return x.sin()

    with _counting() as backend:
        compiled = torch.compile(forward, backend=backend, fullgraph=True)
        for _ in range(2):
            output = compiled(torch.ones(3))
            next_window()
            note("output", output)


def compiles_the_backward_pass():
    with _counting() as backend, torch._dynamo.compiled_autograd._enable(torch.compile(backend=backend)):
        train(mlp())


def forbids_recompiling():
    with _counting() as backend:
        model = torch.compile(mlp(), backend=backend)
        train(model, steps=1)
        with torch.compiler.set_stance("fail_on_recompile"):
            train(model)
