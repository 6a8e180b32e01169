"""Loops of many shapes, with the standard library alone. The first argument names one.

Each writes `step UNIX_TIME` as a step ends. The comment `# counted: NAME` marks the line that stands for it.
"""

import itertools
import os
import signal
import sys
import threading
import time
from contextlib import nullcontext

import harness

STEP_S = float(os.environ.get("STEP_S", "0.02"))


def work(seconds=STEP_S):
    time.sleep(seconds)


def ended():
    harness.say(f"step {time.time():.6f}")
    if not harness.running():
        sys.exit()


def plain():
    while True:
        work()  # counted: plain
        ended()


def skipping():
    for number in itertools.count():  # counted: skipping
        try:
            with nullcontext():
                work()
            if number % 3:
                raise KeyError
        except KeyError:
            ended()
            continue
        ended()


def epochs():
    for _epoch in itertools.count():
        for _ in range(3):  # counted: epochs
            work()
            ended()
        evaluate()


def evaluate():
    for _ in range(8):
        work()


def train_step(state):
    work(STEP_S / 10)
    return state


def train_epoch(state):
    """As in JAX, the steps are only queued, and the time goes to waiting for their results."""
    for _ in range(4):  # counted: queued
        state = train_step(state)
        ended()
    work(5 * STEP_S)
    return state


def queued(state=None):
    for _ in itertools.count():
        state = train_epoch(state)


def queued_inline(state=None):
    for _epoch in itertools.count():
        for _ in range(2):
            work(0)
        for _ in range(4):  # counted: queued_inline
            state = train_step(state)
            ended()
        work(5 * STEP_S)


def update(params):
    for _layer in params:
        pass
    work()


def whole_batches(params=(1, 2, 3)):
    """Each epoch is one step."""
    for _epoch in itertools.count():  # counted: whole_batches
        update(params)
        ended()


def tested():
    """Its test runs once more than its body."""
    for _epoch in itertools.count():
        left = 3
        while left > 0:
            left -= 1  # counted: tested
            work()
            ended()


def layers():
    for _ in itertools.count():  # counted: layers
        for _layer in range(4):
            work(STEP_S / 4)
        ended()


def prepared():
    for _ in range(150):
        work()
    train()


def train():
    for _ in itertools.count():  # counted: prepared
        work()
        ended()


def two_phases():
    while not harness.told("next"):
        work()  # counted: first phase
    for _ in itertools.count():  # counted: two_phases
        work()
        ended()


def recompiled():
    """Each loop is freed when it ends, and data that is read all the time takes its memory."""
    for number in itertools.count():
        names = dict(globals())
        source = (
            "def loop():\n for _ in itertools.count():\n  work()\n  ended()\n  if harness.told(word): return"
        )
        exec(compile(source, f"/made/loop{number}.py", "exec"), names)
        names["word"] = f"next{number}"
        yield names.pop("loop")
        filling = [bytes(size) for size in range(32, 512, 8) for _ in range(50)]
        for _ in range(20):
            sum(map(sum, filling))


class Model:
    def predict(self):
        work(STEP_S)  # counted: Model.predict

    @staticmethod
    def run():
        work()


class Other:
    def run(self):
        work()


def logged(function):
    def wrapper():
        function()

    return wrapper


@logged
def brief():
    return ended()


def spin():
    total = 0
    for number in range(100_000):
        total += number  # counted: spin


def called():
    while True:
        Model().predict()
        brief()
        spin()


def pooled(threads=3):
    def serve():
        while True:
            turn.acquire()
            brief()

    turn = threading.Semaphore(0)
    for _ in range(threads):
        threading.Thread(target=serve, daemon=True).start()
    while harness.running():
        work()
        turn.release()


def crowded():
    """More threads take turns than can be watched."""
    pooled(40)


def fleeting():
    """Each step has a thread of its own, and only some of those last long enough to be found."""

    def serve():
        work(2 * STEP_S)
        work(0)  # counted: fleeting

    while harness.running():
        threading.Thread(target=serve).start()
        work()
        ended()


def forking():
    """A child runs the same lines, and counts for nothing. Any signal is fatal."""
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    while True:
        work()  # counted: forking
        if not os.fork():
            for _ in range(3):
                work(0)
            os._exit(0)
        os.wait()
        ended()


def first_of_each():
    loops = recompiled()
    next(loops)()
    next(loops)()


def spinning():
    while harness.running():
        spin()


harness.ready()
globals()[sys.argv[1]]()
