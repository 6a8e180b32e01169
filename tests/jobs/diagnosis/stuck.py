"""Single jobs that hang. Only the last needs a framework."""

import multiprocessing
import os
import threading
import time

import harness
from common import Pace, run

FIRST, SECOND = threading.Lock(), threading.Lock()


def flush_log(taken):
    with SECOND:
        taken.set()
        with FIRST:
            pass


def update_table():
    taken = threading.Event()
    with FIRST:
        threading.Thread(target=flush_log, args=(taken,), daemon=True).start()
        taken.wait()
        harness.ready()
        with SECOND:
            pass


def deadlock():
    update_table()


def await_file():
    harness.ready()
    while not harness.told("stop"):
        time.sleep(0.05)


def polls():
    await_file()


def next_result(results):
    return results.get()


def dead_producer():
    results = multiprocessing.Queue()
    multiprocessing.Process(target=os._exit, args=(1,)).start()
    harness.ready()
    next_result(results)


def read_blob():
    os.read(os.pipe()[0], 1)


def stuck_worker():
    import torch
    from common import Learner

    class Blobs(torch.utils.data.Dataset):
        def __len__(self):
            return 1000

        def __getitem__(self, index):
            return read_blob() if index == 25 else torch.ones(256)

    learner, pace = Learner(), Pace()
    for batch in torch.utils.data.DataLoader(Blobs(), batch_size=8, num_workers=2):
        learner.learn(batch)
        pace.step()


run(globals())
