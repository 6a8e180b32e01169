"""Once the file FLAG exists, each sample takes SECONDS longer. usage: FLAG WORKERS SECONDS"""

import os
import sys
import time

import torch
import torch.nn as nn
from steplog import FIXED, step_ended
from torch.utils.data import DataLoader, Dataset

torch.set_num_threads(1)
FLAG = sys.argv[1]


class Records(Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, i):
        if os.path.exists(FLAG) and not FIXED:
            time.sleep(float(sys.argv[3]))
        return torch.randn(1024), i % 10


def main():
    model = nn.Sequential(nn.Linear(1024, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 10))
    opt = torch.optim.SGD(model.parameters(), lr=0.01)
    for x, y in DataLoader(Records(), batch_size=8, num_workers=int(sys.argv[2])):
        opt.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        opt.step()
        time.sleep(0.15)
        step_ended()


main()
