"""One rank of a DDP job over gloo. Arguments: DataLoader workers, and seconds of rest in each step.

The rest stands for a GPU's time, so that many ranks fit on a few cores.
"""

import sys
import time

import harness
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def main(workers, rest_s):
    dist.init_process_group("gloo")
    layer = nn.TransformerEncoderLayer(64, 4, 256, batch_first=True)
    model = nn.parallel.DistributedDataParallel(nn.TransformerEncoder(layer, 2))
    optimizer = torch.optim.AdamW(model.parameters())
    data = TensorDataset(torch.randn(1024, 32, 64))
    loader = DataLoader(data, batch_size=8, num_workers=workers, persistent_workers=workers > 0)
    steps = 0
    while True:
        for (batch,) in loader:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            time.sleep(rest_s)
            steps += 1
            if steps == 1:
                harness.ready()
            stopping = torch.tensor(float(not harness.running()))
            dist.all_reduce(stopping)
            if stopping:
                dist.barrier()
                dist.destroy_process_group()
                return


main(int(sys.argv[1]), float(sys.argv[2]))
harness.say("done")
