"""Trains a model under its framework's own profiler, and writes that profiler's self times to `expected`.

The steps come in bursts, so that the sampler can be kept away from the profiler's bookkeeping: the job says
`armed N`, runs steps from `go N` until `halt N`, and says `halted N`; then it adds up, once told `add N`.
"""

import collections
import json
import os
import sys
import warnings

import harness


def torch_model(kind):
    import torch
    from torch import nn

    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(128, 256, num_layers=2, batch_first=True)
            self.out = nn.Linear(256, 64)

        def forward(self, batch):
            return self.out(self.lstm(batch)[0])

    def convolutions(inputs, outputs):
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    if kind == "transformer":
        layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
        return nn.TransformerEncoder(layer, 2), torch.randn(16, 64, 256)
    if kind == "conv":
        return nn.Sequential(*convolutions(3, 32), *convolutions(32, 64)), torch.randn(32, 3, 48, 48)
    if kind == "lstm":
        return Recurrent(), torch.randn(32, 48, 128)
    layers = [part for _ in range(12) for part in (nn.Linear(16, 16), nn.Tanh())]
    return nn.Sequential(*layers), torch.randn(4, 16)


class Torch:
    def __init__(self, kind):
        import torch

        self.torch = torch
        self.model, self.batch = torch_model(kind)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=1e-5)

    def step(self):
        self.optimizer.zero_grad()
        self.model(self.batch).square().mean().backward()
        self.optimizer.step()

    def start(self):
        self.profiler = self.torch.profiler.profile(activities=[self.torch.profiler.ProfilerActivity.CPU])
        self.profiler.start()

    def stop(self):
        self.profiler.stop()
        return [
            (event.start_ns(), event.start_ns() + event.duration_ns(), event.name())
            for event in self.profiler.profiler.kineto_results.events()
            if event.name().startswith("aten::")
        ]


class Paddle:
    def __init__(self):
        import paddle
        from paddle import nn

        self.paddle = paddle
        self.model = nn.Sequential(
            *(nn.Conv2D(3, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2D(2), nn.Flatten()),
            *(nn.Linear(4096, 512), nn.LayerNorm(512), nn.GELU(), nn.Linear(512, 64), nn.Softmax()),
        )
        self.batch = paddle.randn([64, 3, 32, 32])
        self.optimizer = paddle.optimizer.Adam(1e-5, parameters=self.model.parameters())

    def step(self):
        self.optimizer.clear_grad()
        self.model(self.batch).square().mean().backward()
        self.optimizer.step()

    def start(self):
        self.profiler = self.paddle.profiler.Profiler(
            targets=[self.paddle.profiler.ProfilerTarget.CPU], on_trace_ready=lambda _: None
        )
        self.profiler.start()

    def stop(self):
        self.profiler.stop()
        nodes, spans = list(self.profiler.profiler_result.get_data().values()), []
        while nodes:
            node = nodes.pop()
            nodes += node.children_node
            names = [child.name for child in node.children_node if child.name.endswith(" infer_meta")]
            spans += [(node.start_ns, node.end_ns, name.split()[0]) for name in names[:1]]
        del self.profiler  # Paddle has room for only one
        return spans


def add_self_times(spans, self_ns):
    enclosing = []
    for start, end, name in sorted(spans, key=lambda span: (span[0], -span[1])):
        while enclosing and enclosing[-1][0] <= start:
            enclosing.pop()
        if enclosing:
            self_ns[enclosing[-1][1]] -= end - start
        self_ns[name] += end - start
        enclosing.append((end, name))


def main():
    warnings.simplefilter("ignore")
    trainer = Paddle() if sys.argv[1] == "paddle" else Torch(sys.argv[1])
    for _ in range(3):
        trainer.step()
    harness.ready()
    while sys.argv[2:] == ["unprofiled"] and harness.running():
        trainer.step()
    burst = 0
    while harness.running():
        trainer.start()
        harness.say(f"armed {burst}.")
        harness.wait_for(f"go {burst}")
        while harness.running() and not harness.told(f"halt {burst}"):
            trainer.step()
        harness.say(f"halted {burst}.")
        harness.wait_for(f"add {burst}")
        self_ns = collections.Counter()
        add_self_times(trainer.stop(), self_ns)
        with open(os.path.join(os.environ["JOB_FOLDER"], f"expected {burst}"), "w") as file:
            json.dump(self_ns, file)
        burst += 1


main()
