"""Jobs with nothing wrong, some of which do things that look wrong."""

import time

from common import Learner, Pace, mlp, run, scratch


def conv_net():
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    blocks = [(nn.Conv2d(i, o, 3, padding=1), nn.BatchNorm2d(o), nn.ReLU()) for i, o in ((3, 32), (32, 64))]
    model = nn.Sequential(*blocks[0], *blocks[1], nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    data = TensorDataset(torch.randn(1024, 3, 32, 32), torch.randint(10, (1024,)))
    pace = Pace()
    while True:
        for images, labels in DataLoader(data, batch_size=64, shuffle=True, num_workers=2):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            if not pace.step():
                return


def transformer():
    import torch
    from torch import nn

    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, 512, batch_first=True), 3)
    optimizer = torch.optim.AdamW(model.parameters())
    pace = Pace()
    while pace.step():
        model(torch.randn(8, 64, 256)).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def hugging_face():
    import torch
    import transformers

    pace = Pace()

    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = not pace.step()

    config = transformers.GPT2Config(vocab_size=1000, n_positions=64, n_embd=128, n_layer=2, n_head=4)
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1000, (4096, 64))]
    arguments = transformers.TrainingArguments(
        scratch("out"), per_device_train_batch_size=16, max_steps=10**5, save_strategy="no", use_cpu=True
    )
    model = transformers.GPT2LMHeadModel(config)
    transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Stop()]).train()


def lightning():
    import lightning as pl
    import torch

    pace = Pace()

    class Task(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp(1536, 3)

        def training_step(self, batch):
            self.trainer.should_stop = not pace.step()
            return self.net(batch[0]).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    data = torch.utils.data.TensorDataset(torch.randn(16384, 256))
    trainer = pl.Trainer(max_epochs=-1, logger=False, enable_checkpointing=False, accelerator="cpu")
    trainer.fit(Task(), torch.utils.data.DataLoader(data, batch_size=256))


def paddle_net():
    import paddle
    from paddle import nn

    model = nn.Sequential(
        nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 8)
    )
    optimizer = paddle.optimizer.Adam(parameters=model.parameters())
    inputs, pace = paddle.randn([1536, 256]), Pace()
    while pace.step():
        loss = model(inputs).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()


def long_steps():
    learner, pace = Learner(mlp(2048, 4), batch=4096), Pace(warm_up=1)
    while pace.step():
        learner.learn()


def train_with_one_pause(pause):
    learner, pace = Learner(batch=1536), Pace()
    while pace.step():
        learner.learn()
        if pause and pace.after(4):
            pause = pause(learner)


def evaluation():
    import torch

    def evaluate(learner):
        deadline = time.monotonic() + 5
        with torch.no_grad():
            while time.monotonic() < deadline:
                learner.model(learner.inputs).argmax(1)

    train_with_one_pause(evaluate)


def one_checkpoint():
    import torch

    def save(learner):
        deadline, shard = time.monotonic() + 4, torch.ones(20_000_000)
        while time.monotonic() < deadline:
            torch.save(shard, scratch("shard.pt"))

    train_with_one_pause(save)


def compilation():
    import torch

    def compile_model(learner):
        learner.model = torch.compile(learner.model)

    train_with_one_pause(compile_model)


def small_mlp():
    import torch

    learner, pace = Learner(mlp(256), batch=64), Pace()
    data = torch.utils.data.TensorDataset(torch.randn(8192, 256))
    while True:
        for (batch,) in torch.utils.data.DataLoader(data, batch_size=64, shuffle=True):
            learner.learn(batch).item()
            if not pace.step():
                return


def numpy_net():
    import numpy as np

    random = np.random.default_rng(0)
    inputs, first, second = (random.standard_normal((1024, 1024), dtype=np.float32) / 32 for _ in range(3))
    pace = Pace()
    while pace.step():
        hidden = np.maximum(inputs @ first, 0)
        error = hidden @ second / 1024
        second -= 1e-3 * (hidden.T @ error)
        first -= 1e-3 * (inputs.T @ (error @ second.T * (hidden > 0)))


def jax_net():
    import jax
    import jax.numpy as jnp

    @jax.jit
    def update(weights, inputs):
        return weights - 1e-3 * jax.grad(lambda w: jnp.tanh(inputs @ w).var())(weights)

    weights, inputs, pace = jnp.eye(1024), jnp.ones((1024, 1024)), Pace()
    while pace.step():
        weights = update(weights, inputs).block_until_ready()


run(globals())
