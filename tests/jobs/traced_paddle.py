"""A small Paddle job that trains in the mode that its argument names."""

import collections
import contextlib
import json
import os
import sys
import threading
import time

import harness
import numpy as np


@contextlib.contextmanager
def no_stderr():
    """Paddle writes there when it starts and when it is profiled. Our tracing must not."""
    kept = os.dup(2)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    yield
    os.dup2(kept, 2)


with no_stderr():
    import paddle
    from paddle import nn


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(16, 32)
        self.mix = self.create_parameter([32, 24])

    def forward(self, batch):
        hidden = self.hidden(batch)
        mixed = hidden @ self.mix
        return paddle.tanh(mixed).mean()


def tell(label, value):
    harness.say(f"{label} {json.dumps(value)}")


def dynamic(wrap=lambda model: model):
    paddle.seed(0)
    model = wrap(Net())
    optimizer = paddle.optimizer.Adam(parameters=model.parameters())

    def step():
        with paddle.profiler.RecordEvent("my range"):
            loss = model(paddle.randn([8, 16]))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss.item()

    return step


def to_static():
    return dynamic(paddle.jit.to_static)


def with_helper():
    train = dynamic()

    def step():
        helper = threading.Thread(target=lambda: paddle.ones([3]).cos())
        helper.start()
        helper.join()
        return train()

    return step


def inference():
    paddle.seed(0)
    model = Net()
    return lambda: model(paddle.randn([8, 16])).item()


def static():
    paddle.enable_static()
    paddle.seed(0)
    main, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(main, startup), paddle.utils.unique_name.guard():
        batch = paddle.static.data("batch", [8, 16])
        first = paddle.static.nn.fc(batch, 32)
        second = paddle.static.nn.fc(paddle.tanh(first), 24)
        loss = second.mean()
        paddle.optimizer.SGD().minimize(loss)
    executor = paddle.static.Executor()
    executor.run(startup)
    feed = {"batch": np.ones((8, 16), "float32")}
    return lambda: executor.run(main, feed, [loss])[0].item()


def profile_one(step):
    path = os.path.join(os.environ["JOB_FOLDER"], "own.json")
    with no_stderr(), paddle.profiler.Profiler(on_trace_ready=lambda profiler: profiler.export(path)):
        step()
    with open(path) as file:
        events = json.load(file)["traceEvents"]
    names = (event["name"].rpartition("[")[0] for event in events if event.get("cat") == "Operator")
    tell("calls", collections.Counter(names))


def main():
    build = globals()[sys.argv[1]]
    with no_stderr():
        step = build()
        losses = [step(), step()]
    harness.ready()
    interrupted = False
    while harness.running():
        losses.append(step())
        time.sleep(0.005)
        if harness.told("profile") and sys.gettrace() and not interrupted:
            interrupted = True
            profile_one(lambda: losses.append(step()))
    with no_stderr():
        step = build()
        tell("identical", [step() for _ in losses] == losses)
    profile_one(step)


main()
