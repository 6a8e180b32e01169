"""A small training loop in each framework, all in functions whose names say nothing. The argument picks one."""

import json
import os
import sys
import threading
import time

import harness

WIDTH = 768


def torch_parts():
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh(), torch.nn.Linear(WIDTH, WIDTH))
    return torch, model, torch.utils.data.TensorDataset(torch.randn(4096, WIDTH))


def torch_thread():
    torch, model, data = torch_parts()
    optimizer = torch.optim.Adam(model.parameters())
    folder = os.environ["JOB_FOLDER"]
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=0, world_size=1)

    marks = []

    def mark(phase):
        marks.append((time.time_ns(), phase))

    def one():
        while harness.running():
            mark("data")
            (batch,) = next(iter(torch.utils.data.DataLoader(data, batch_size=256)))
            mark("forward")
            loss = model(batch).sum()
            mark("backward")
            loss.backward()
            mark("communication")
            torch.distributed.all_gather([gathered], data.tensors[0])
            mark("optimizer")
            optimizer.step()
            mark("checkpoint")
            torch.save(model.state_dict(), f"{folder}/model")
            mark("other")
            if len(marks) == 7:  # the first step also imports and allocates
                harness.ready()

    gathered = torch.empty_like(data.tensors[0])
    thread = threading.Thread(target=one, name="loop")
    thread.start()
    thread.join()
    torch.distributed.destroy_process_group()
    with open(f"{folder}/marks", "w") as file:
        json.dump(marks, file)


def paddle_workers():
    import paddle

    class Rows(paddle.io.Dataset):
        def __len__(self):
            return 2048

        def __getitem__(self, index):
            return [float(index)] * 64

    model = paddle.nn.Sequential(paddle.nn.Linear(64, WIDTH), paddle.nn.Linear(WIDTH, WIDTH))
    optimizer = paddle.optimizer.Adam(parameters=model.parameters())
    while harness.running():
        for step, columns in enumerate(paddle.io.DataLoader(Rows(), batch_size=256, num_workers=1)):
            model(paddle.stack(columns, 1).astype("float32")).mean().backward()
            optimizer.step()
            optimizer.clear_grad()
            if step == 0:
                harness.ready()


def hugging_face():
    import transformers

    torch, inner, data = torch_parts()

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = inner

        def forward(self, rows):
            return {"loss": self.inner(rows).square().mean()}

    class Handshake(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 1:
                harness.ready()
            control.should_training_stop = not harness.running()

    arguments = transformers.TrainingArguments(
        os.environ["JOB_FOLDER"],
        max_steps=10**6,
        per_device_train_batch_size=256,
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    rows = [{"rows": row} for (row,) in data]
    transformers.Trainer(Model(), arguments, train_dataset=rows, callbacks=[Handshake()]).train()


def lightning_ranks():
    import lightning

    torch, inner, data = torch_parts()

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.inner = inner

        def training_step(self, batch):
            if self.global_step == 1:
                harness.ready()
            self.trainer.should_stop = self.trainer.strategy.broadcast(not harness.running())
            return self.inner(batch[0]).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=-1, **quiet)
    trainer.fit(Model(), torch.utils.data.DataLoader(data, batch_size=256))


def jax_eager():
    import jax

    weights = jax.numpy.ones((64, 64))
    gradient = jax.grad(lambda weights: jax.numpy.tanh(weights @ weights).sum())
    gradient(weights)
    harness.ready()
    while harness.running():
        gradient(weights)  # an update by hand is in no phase, and its share varies with the machine's load


globals()[sys.argv[1]]()
