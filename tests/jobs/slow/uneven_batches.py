"""One of two ranks has a batch more, so both hang at the end of the first epoch."""

import os
import tempfile

import torch
import torch.distributed as dist
from steplog import FIXED, step_ended
from torch import nn

os.environ["GLOO_SOCKET_IFNAME"] = "lo"


def train_epoch(net, opt, batches):
    for x in batches:
        opt.zero_grad()
        net(x).square().mean().backward()
        opt.step()
        if dist.get_rank() == 0:
            step_ended(ready_after=3)


def finish_epoch(group):
    dist.barrier(group)


def work(rank, store):
    dist.init_process_group("gloo", init_method="file://" + store, rank=rank, world_size=2)
    control = dist.new_group()
    net = nn.parallel.DistributedDataParallel(
        nn.Sequential(nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 512))
    )
    opt = torch.optim.SGD(net.parameters(), lr=1e-3)
    shard = [torch.randn(512, 512) for _ in range(10 if FIXED else 11)][rank::2]
    train_epoch(net, opt, shard[:3])
    while True:
        train_epoch(net, opt, shard)
        finish_epoch(control)


if __name__ == "__main__":
    torch.multiprocessing.start_processes(
        work, (tempfile.mkdtemp() + "/store",), nprocs=2, start_method="fork"
    )
