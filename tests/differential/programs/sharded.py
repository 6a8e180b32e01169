"""FSDP2, tensor parallelism and DDP on two gloo ranks. The job is rank 0, and starts this file as rank 1."""

import subprocess
import sys
import tempfile
from functools import partial

import observe
import torch
import torch.distributed as dist
from observe import mlp, next_window, note, note_survivors, train, watch
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import parallel


def shard(model, mesh, **options):
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh, **options)
    return model


def fsdp2(mesh):
    model = shard(mlp(), mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer)
    weights, moments = get_state_dict(model, optimizer)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    train(model, optimizer, label="resumed")
    watch(model=model, optimizer=optimizer)


def fsdp2_offloaded(mesh):
    train(shard(mlp(), mesh, offload_policy=CPUOffloadPolicy(pin_memory=False)))


def fsdp2_moved_after_use(mesh):
    reference = shard(mlp(), mesh, reshard_after_forward=True)
    for _ in range(2):
        with torch.no_grad():
            note("output", reference(torch.ones(3, 4)))
            note("norm", torch.nn.utils.get_total_norm(reference.parameters()).full_tensor())
        reference.to("cpu")
        next_window()


def tensor_parallel(mesh):
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    model = parallel.parallelize_module(mlp(), mesh, plan)
    train(model)
    model(torch.ones(3, 4)).sum().backward()
    note("converted", model.to(torch.float64).state_dict())
    watch(model=model)
    del model
    note_survivors("after del")


def ddp(_mesh):
    model = torch.nn.parallel.DistributedDataParallel(mlp())
    train(model)
    watch(model=model)


def as_rank(rank, name, folder):
    torch.manual_seed(0)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    try:
        globals()[name](init_device_mesh("cpu", (2,)))
        dist.barrier()
    finally:
        dist.destroy_process_group()


def with_a_peer(name):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, name, folder]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as peer:
            try:
                as_rank(0, name, folder)
            finally:
                peer.kill()


def programs():
    for function in (fsdp2, fsdp2_offloaded, fsdp2_moved_after_use, tensor_parallel, ddp):
        yield function.__name__, partial(with_a_peer, function.__name__)


if __name__ == "__main__":
    observe.send = lambda **_: None
    as_rank(1, *sys.argv[1:])
