"""Jobs that wait for their data, and jobs that spend their time on checkpoints."""

import json
import os
import pickle
import queue
import threading
import time

import numpy as np
import torch
from common import Learner, Pace, mlp, run, scratch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset


def fetch_record(index):
    time.sleep(0.025)
    return torch.full((256,), index % 7 / 7)


class RemoteRecords(Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        return fetch_record(index)


class Checksummed(Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        total = 0
        for number in range(20_000):
            total = (total * 31 + number) % 1009
        return torch.full((256,), total / 1009)


def consume(batches):
    learner, pace = Learner(), Pace()
    for batch in batches:
        learner.learn(batch)
        if not pace.step():
            break


def sleeping_workers():
    consume(DataLoader(RemoteRecords(), batch_size=32, num_workers=2))


def busy_getitem():
    consume(DataLoader(Checksummed(), batch_size=64))


def pad(rows):
    cells = [[float(value) for value in row[0]] for row in rows]
    return torch.tensor(cells)


def slow_collate():
    data = TensorDataset(torch.randn(2**16, 256))
    consume(DataLoader(data, batch_size=128, collate_fn=pad, num_workers=1))


def pull():
    time.sleep(0.12)
    return torch.randn(256, 256)


def hand_written():
    learner, pace = Learner(), Pace()
    while pace.step():
        batch = pull()
        learner.learn(batch)


def refill(batches):
    while True:
        time.sleep(0.15)
        batches.put(torch.randn(256, 256))


def prefetch_thread():
    batches = queue.Queue(4)
    threading.Thread(target=refill, args=(batches,), daemon=True).start()
    consume(iter(batches.get, None))


class JsonLines(IterableDataset):
    line = json.dumps({"x": [0.123456] * 256, "tokens": list(range(8000))})

    def __iter__(self):
        while True:
            yield torch.tensor(json.loads(self.line)["x"])


def spawned_parser():
    consume(DataLoader(JsonLines(), batch_size=128, num_workers=1, multiprocessing_context="spawn"))


def fetch_array(index):
    time.sleep(0.005)
    return np.ones(256, dtype=np.float32)


def paddle_loader():
    import paddle

    class Arrays(paddle.io.Dataset):
        def __len__(self):
            return 10**6

        def __getitem__(self, index):
            return fetch_array(index), 0

    model, pace = paddle.nn.Linear(256, 2048), Pace()
    for batch, _ in paddle.io.DataLoader(Arrays(), batch_size=32):
        model(batch).mean().backward()
        if not pace.step():
            break


def keep(state):
    torch.save(state, scratch("state.pt"))


def torch_save():
    learner, pace = Learner(), Pace()
    table = torch.randn(20_000_000)
    while pace.step():
        learner.learn()
        if pace.steps % 3 == 0:
            keep({"model": learner.model.state_dict(), "table": table})


def persist(arrays):
    with open(scratch("state.pickle"), "wb") as file:
        pickle.dump(arrays, file)
        file.flush()
        os.fsync(file.fileno())


def pickled():
    learner, pace = Learner(), Pace()
    arrays = [parameter.detach().numpy() for parameter in mlp(2048, 3).parameters()]
    while pace.step():
        learner.learn()
        persist(arrays)


if __name__ == "__main__":
    run(globals())
