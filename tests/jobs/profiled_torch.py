"""Trains under torch.profiler, and writes its trace and its own table into the folder that it is given."""

import json
import sys

import torch
from torch import nn

FOLDER = sys.argv[1]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 16, 3, padding=1)
        self.encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)

    def forward(self, x):
        return project(self.encoder(self.conv(x).transpose(1, 2)).flatten(1))


def project(x):
    return x @ torch.ones(160, 7)


def step():
    with torch.profiler.record_function('the "model"'):
        loss = model(next(batches)).sum()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


torch.set_num_threads(1)
torch.distributed.init_process_group("gloo", init_method=f"file://{FOLDER}/store", rank=0, world_size=1)
model = nn.parallel.DistributedDataParallel(Net())
optimizer = torch.optim.Adam(model.parameters())
batches = iter(torch.utils.data.DataLoader(torch.randn(64, 4, 10), batch_size=3))
schedule = torch.profiler.schedule(wait=1, warmup=1, active=3, repeat=1)
with torch.profiler.profile(record_shapes=True, with_stack=True, profile_memory=True, schedule=schedule) as p:
    for _ in range(5):
        step()
        p.step()
p.export_chrome_trace(f"{FOLDER}/trace.json")

calls = [{"name": e.name, "shapes": e.input_shapes, "total_us": e.cpu_time_total} for e in p.events()]
averages = {e.key: [e.count, e.cpu_time_total, e.self_cpu_time_total] for e in p.key_averages()}
with open(f"{FOLDER}/own.json", "w") as file:
    sizes = sum(parameter.numel() * 4 for parameter in model.parameters())
    json.dump({"averages": averages, "calls": calls, "parameter_bytes": sizes}, file)
torch.distributed.destroy_process_group()
