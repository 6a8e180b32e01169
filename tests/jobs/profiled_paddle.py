"""Trains under Paddle's profiler, and writes its trace and its summary into the folder that it is given."""

import contextlib
import sys

import paddle

FOLDER = sys.argv[1]

model = paddle.nn.Sequential(
    paddle.nn.Embedding(50, 16), paddle.nn.TransformerEncoderLayer(16, 2, 32), paddle.nn.Linear(16, 3)
)
optimizer = paddle.optimizer.Momentum(parameters=model.parameters())
tokens = paddle.randint(0, 50, [4, 10])
with paddle.profiler.Profiler(scheduler=(1, 4), on_trace_ready=lambda _: None) as profiler:
    for _ in range(4):
        model(tokens).mean().backward()
        optimizer.step()
        optimizer.clear_grad()
        profiler.step()
profiler.export(f"{FOLDER}/trace.json", "json")
with open(f"{FOLDER}/summary.txt", "w") as file, contextlib.redirect_stdout(file):
    profiler.summary()
