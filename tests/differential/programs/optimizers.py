"""PyTorch's own samples of every optimizer's settings, with its schedulers: trained, saved, copied, dropped."""

import copy
import pickle
from functools import partial

import torch
from observe import note, note_survivors, noting_errors, watch
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.testing._internal.common_optimizers import optim_db


def programs():
    for info in optim_db:
        fused = ["fused"] if "cpu" in info.supports_fused_on else []
        for way in ["plain", *(["foreach"] if "foreach" in info.supported_impls else []), *fused]:
            for number, sample in enumerate(info.optim_inputs_func(device="cpu", dtype=torch.float32)):
                settings = sample.kwargs if way == "plain" else {**sample.kwargs, way: True}
                schedule = info.scheduler_inputs[number % len(info.scheduler_inputs)]
                yield f"{info.name}/{way}{number}", partial(use, info, settings, schedule)


def use(info, settings, schedule):
    model = torch.nn.Embedding(6, 4, sparse=info.only_supports_sparse_grads)
    optimizer = info.optim_cls(model.parameters(), **copy.deepcopy(settings))
    train(model, optimizer, [make(optimizer) for make in schedule], "first")

    resumed = info.optim_cls(model.parameters(), **copy.deepcopy(settings))
    resumed.load_state_dict(pickle.loads(pickle.dumps(optimizer.state_dict())))
    watch(optimizer=optimizer)
    del optimizer
    note_survivors("after deleting the optimizer")
    train(model, resumed, [], "resumed")

    with noting_errors("copying"):
        train(*copy.deepcopy((model, resumed)), [], "copied")
    watch(model=model, resumed=resumed)


def train(model, optimizer, schedulers, label):
    def closure():
        optimizer.zero_grad()
        loss = model(torch.tensor([0, 2, 5])).sin().sum()
        loss.backward()
        return loss

    for _ in range(3):
        loss = optimizer.step(closure)
        for scheduler in schedulers:
            scheduler.step(*([loss.item()] if isinstance(scheduler, ReduceLROnPlateau) else []))
        watch(gradient=model.weight.grad, loss=loss)
        del loss
        optimizer.zero_grad()
        note_survivors(f"after a step: {label}")
    note(label, (model.state_dict(), optimizer.state_dict()))
