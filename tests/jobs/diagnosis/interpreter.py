"""Jobs that lose their time in the interpreter: to the collector, the GIL, tiny operators or plain Python."""

import copy
import gc
import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from common import Learner, Pace, mlp, run
from torch import nn


def repeat(*parts):
    pace = Pace()
    while pace.step():
        for part in parts:
            part()


def annotate():
    return [{"span": [index, index + 1]} for index in range(120_000)]


def many_objects():
    vocabulary = [[index] for index in range(300_000)]
    repeat(Learner(batch=64).learn, annotate)
    return vocabulary


def tidy():
    gc.collect()


def collects_each_step():
    repeat(Learner().learn, tidy)


def watch_metrics():
    total = 0
    while True:
        for number in range(1000):
            total += number * number


def counting_thread():
    threading.Thread(target=watch_metrics, daemon=True).start()
    repeat(Learner().learn)


def scan_logs(done):
    text = json.dumps([{"loss": index} for index in range(3000)])
    while not done.is_set():
        re.findall(r"\d+", json.dumps(json.loads(text)))


def parsing_pool():
    done = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(scan_logs, done)
        repeat(Learner().learn)
        done.set()


class Recurrence(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(8, 8)

    def forward(self, inputs):
        state = torch.zeros(4, 8)
        for position in range(256):
            state = torch.tanh(self.cell(state) + inputs[:4, position, None])
        return state


def tiny_recurrence():
    repeat(Learner(Recurrence()).learn)


def clamp_each(values):
    for index in range(len(values)):
        values[index] = values[index] * 0.5 + 1


def element_loop():
    values = torch.zeros(8000)
    repeat(Learner().learn, lambda: clamp_each(values))


def score(outputs):
    best = 0.0
    for left in outputs:
        for right in outputs:
            best = max(best, abs(left - right))
    return best


def pairwise_metric():
    outputs = [index / 7 for index in range(700)]
    repeat(Learner().learn, lambda: score(outputs))


class Configured(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()
        self.config = {f"layer{index}": {"sizes": list(range(100))} for index in range(1000)}

    def settings(self):
        return copy.deepcopy(self.config)

    def forward(self, inputs):
        self.settings()
        return self.body(inputs)


def copies_in_forward():
    repeat(Learner(Configured()).learn)


def report_progress():
    time.sleep(0.1)


def waits_after_step():
    repeat(Learner().learn, report_progress)


run(globals())
