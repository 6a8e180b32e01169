"""FSDP2 on gloo, for `torchrun --nproc-per-node 2`. Rank 1 gets sequences four times as long."""

import torch
import torch.distributed as dist
from steplog import FIXED, step_ended
from torch import nn
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
rank = dist.get_rank()
mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
model = nn.Sequential(*[nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True) for _ in range(2)])
for m in [*model, model]:
    fully_shard(m, mesh=mesh)
opt = torch.optim.AdamW(model.parameters())
while True:
    x = torch.randn(16, 256 if rank and not FIXED else 64, 128)  # the fault
    loss = model(x).pow(2).mean()
    loss.backward()
    opt.step()
    opt.zero_grad()
    if rank == 0:
        step_ended()
