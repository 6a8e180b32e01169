"""Loops in which each line that ends in a comment does one known thing. The argument picks one."""

import gc
import os
import socket
import subprocess
import sys
import threading
import time

import harness

PAUSE_S = 0.04


def later(action, *args):
    threading.Timer(PAUSE_S, action, args).start()


def busy(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        yield


def waits():
    (reading, writing), (near, far), lock = os.pipe(), socket.socketpair(), threading.Lock()
    lock.acquire()
    harness.ready()
    while harness.running():
        later(os.write, writing, b".")
        os.read(reading, 1)  # pipe
        later(far.send, b".")
        near.recv(1)  # socket
        later(lock.release)
        lock.acquire()  # lock
        time.sleep(PAUSE_S)  # sleep
        child = subprocess.Popen(["sleep", str(PAUSE_S)])
        child.wait()  # child


def saving():
    with open(sys.argv[2], "wb", buffering=0) as file:
        harness.ready()
        while harness.running():
            os.pwrite(file.fileno(), bytes(1 << 16), 0)
            os.fsync(file.fileno())  # file


def work():
    cycles = [[] for _ in range(200_000)]
    harness.ready()
    while harness.running() and cycles:
        for _ in busy(PAUSE_S):
            gc.collect()  # gc
        for _ in busy(PAUSE_S):
            sum(number * number for number in range(20_000))  # python


def training():
    import torch

    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                time.sleep(3 * PAUSE_S)  # worker
                yield torch.ones(512, 512)

    @torch.no_grad()
    def second(batch):
        for _ in range(20):
            torch.nn.functional.mse_loss(batch, batch)
        return model(batch)  # evaluation

    model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.Linear(512, 512))
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for step, batch in enumerate(torch.utils.data.DataLoader(Rows(), None, num_workers=1)):  # data
        loss = model(batch).sum()  # forward
        loss.backward()  # backward
        optimizer.step()
        second(batch)
        if step == 1:
            harness.ready()
        if not harness.running():
            break


def ranks():
    import torch

    rank = int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    for step in range(3000):
        time.sleep(3 * PAUSE_S * rank)
        model(torch.ones(8)).sum().backward()  # ddp
        if step == 2:
            harness.ready()


def recompiling():
    import jax

    harness.ready()
    while harness.running():
        jax.jit(lambda x: jax.numpy.tanh(x).sum())(1.0)  # compile


def handing_over():
    import jax

    square, matrix = jax.jit(lambda x: x @ x), jax.numpy.ones((1024, 1024))
    square(matrix).block_until_ready()
    harness.ready()
    while harness.running():
        square(matrix).block_until_ready()  # xla


globals()[sys.argv[1]]()
