"""A PyTorch job that waits for its data, so that it has a finding. It stands still while a file `hang` exists."""

import ctypes
import os
import time

import torch

PR_SET_PTRACER, ANYONE = 0x59616D61, ctypes.c_ulong(-1)


class Records(torch.utils.data.Dataset):
    def __len__(self):
        return 10**4

    def __getitem__(self, index):
        time.sleep(0.06)
        return torch.randn(512, 256)


def main():
    ctypes.CDLL(None).prctl(PR_SET_PTRACER, ANYONE, 0, 0, 0)
    torch.set_num_threads(1)
    model = torch.nn.Linear(256, 1024)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    print("ready", flush=True)
    for batch in torch.utils.data.DataLoader(Records()):
        optimizer.zero_grad()
        with torch.profiler.record_function("loss"):
            loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        while os.path.exists("hang"):
            time.sleep(1)


main()
