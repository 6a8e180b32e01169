"""A small PyTorch job that trains in the style that its argument names, and does as it is told meanwhile."""

import collections
import contextlib
import json
import os
import signal
import sys
import threading
import time

import harness
import torch
from torch import nn
from torch.profiler import profile, record_function, schedule
from torch.utils.data import DataLoader, TensorDataset

LABEL = 'a "quoted" \\ label'


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(16, 32)
        self.mix = nn.Parameter(torch.randn(32, 24))
        self.head = nn.Linear(24, 4)

    def forward(self, batch):
        hidden = nn.functional.dropout(self.hidden(batch), 0.1)
        mixed = hidden @ self.mix
        return self.head(mixed.tanh())


class Trainer:
    def __init__(self):
        torch.manual_seed(0)
        self.model = Net()
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.losses = []

    def loss(self, batch=None):
        return self.model(torch.randn(8, 16) if batch is None else batch).square().mean()

    def step(self, batch=None):
        self.optimizer.zero_grad()
        with record_function(LABEL):
            loss = self.loss(batch)
        loss.backward()
        self.optimizer.step()
        self.losses.append(loss.item())


def tell(label, value):
    harness.say(f"{label} {json.dumps(value)}")


def traced():
    return torch.autograd._profiler_enabled()


def obey(word):
    """True once for each time that the test has said it."""
    if not harness.told(word):
        return False
    os.unlink(os.path.join(os.environ["JOB_FOLDER"], word))
    return True


@contextlib.contextmanager
def no_stderr():
    """The job's own profiler writes there, and ours must not."""
    kept = os.dup(2)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    yield
    os.dup2(kept, 2)


def loop(step):
    step()
    harness.ready()
    while harness.running():
        step()
        time.sleep(0.005)


def calls_in(profiler):
    calls = collections.Counter()
    for event in profiler.events():
        calls[f"{event.name} {json.dumps(event.input_shapes, separators=(',', ':'))}"] += 1
    return calls


def plain():
    trainer = Trainer()
    loop(trainer.step)
    again = Trainer()
    for _ in trainer.losses:
        again.step()
    tell("identical", again.losses == trainer.losses)
    tell(
        "hooks",
        [len(sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks), bool(sys.gettrace())],
    )
    with no_stderr(), profile(record_shapes=True) as profiler:
        again.step()
    tell("calls", calls_in(profiler))


def numbered():
    """Takes 25 steps for each `go`. Each runs an operator whose shape tells its number, from -1."""
    trainer = Trainer()
    trainer.step()
    harness.ready()
    while harness.running():
        if obey("go"):
            for number in range(-1, 24):
                harness.say(f"step {number}")
                torch.zeros(number + 2).sigmoid()
                trainer.step()
            harness.say("went")
        time.sleep(0.01)


def styles():
    """Goes on to the next style for each `next`. In each, a step calls `sigmoid` once."""
    model = Net()

    def backward():
        model(torch.ones(8, 16)).sum().backward()

    def inference():
        with torch.no_grad():
            model(torch.ones(8, 16)).sigmoid()

    def functions_only():
        torch.ones(8, 16).sigmoid()

    def no_optimizer():
        functions_only()
        backward()

    def accumulation():
        functions_only()
        for _ in range(4):
            backward()
        optimizers[0].step()

    def two_optimizers():
        functions_only()
        for optimizer in optimizers[:2]:
            backward()
            optimizer.step()

    class Derived(torch.optim.SGD):
        def step(self):
            super().step()

    def nested_step():
        no_optimizer()
        optimizers[2].step()

    def run(style):
        style()
        harness.say(f"ready {style.__name__}")
        while harness.running() and not obey("next"):
            style()
            time.sleep(0.005)

    def on_thread(style):
        thread = threading.Thread(target=run, args=(style,))
        thread.start()
        thread.join()

    run(inference)
    on_thread(inference)
    run(functions_only)
    run(no_optimizer)
    optimizers = [kind(model.parameters(), lr=0) for kind in (torch.optim.SGD, torch.optim.Adam, Derived)]
    run(accumulation)
    run(two_optimizers)
    run(nested_step)
    on_thread(accumulation)
    for parameter in model.parameters():
        own = torch.optim.SGD([parameter], lr=0)
        parameter.register_post_accumulate_grad_hook(lambda _, own=own: own.step())
    run(no_optimizer)


def own_profiler(trainer, before_start=lambda: None):
    """Two steps of the job's own profiler, after two of warm-up."""
    with no_stderr(), profile(schedule=schedule(wait=0, warmup=2, active=2, repeat=1)) as profiler:
        before_start()
        for _ in range(4):
            trainer.step()
            profiler.step()
    tell("own", calls_in(profiler)["aten::tanh []"])


class Probe(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return traced() or sys.gettrace() is not None


class AlarmError(Exception):
    pass


def raise_alarm(*_):
    raise AlarmError


def hazards():
    """Each word that it is told makes it do something awkward in the next traced step."""
    trainer = Trainer()
    compiled = torch.compile(lambda batch: batch.cos() + 1, backend="eager")

    def warm_up_long():
        harness.say("warming")
        while harness.running() and not obey("record"):
            trainer.step()
            time.sleep(0.005)

    def spin(pause_s):
        while harness.running() and traced():
            trainer.loss()
            for _ in range(1000):
                pass
            time.sleep(pause_s)
        harness.say("released")

    def on_other_thread():
        def profile_nothing():
            with no_stderr(), profile() as profiler:
                torch.ones(1).tanh()
            tell("own", calls_in(profiler)["aten::tanh []"])

        thread = threading.Thread(target=profile_nothing)
        thread.start()
        while thread.is_alive():
            time.sleep(0.001)

    def alarm():
        signal.signal(signal.SIGALRM, raise_alarm)
        for _ in range(200):  # one that we swallowed would leave this in its loop
            with contextlib.suppress(AlarmError):
                signal.setitimer(signal.ITIMER_REAL, 0.0002)
                while harness.running():
                    trainer.loss()
        harness.say("alarmed")

    in_window = {
        "profile": lambda: own_profiler(trainer),
        "profile_elsewhere": on_other_thread,
        "fork": lambda: tell("workers", [bool(flag) for flag in DataLoader(Probe(), num_workers=1)]),
        "compile": lambda: compiled(torch.ones(3)),
        "slow": lambda: spin(0.05),
        "flood": lambda: spin(0),
        "alarm": alarm,
    }

    def step():
        trainer.step()
        if obey("warm_up"):
            own_profiler(trainer, warm_up_long)
        if obey("debug"):
            sys.settrace(None if sys.gettrace() else lambda *_: None)
            harness.say("toggled")
        if traced():
            trainer.loss()
            for word, action in in_window.items():
                if obey(word):
                    action()

    loop(step)


def ending():
    """Ends in a window, in the way that it is told. An optimizer would double the time that it takes to start."""
    model = Net()
    endings = {
        "raise": lambda: next(iter(DataLoader([1], collate_fn=lambda _: 1 / 0))),
        "exit": lambda: sys.exit(7),
        "vanish": lambda: os._exit(0),
    }

    def step():
        loss = model(torch.ones(8, 16)).sum()
        for word, end in endings.items():
            if traced() and obey(word):
                end()
        loss.backward()

    loop(step)


def thread_ends():
    trainer = Trainer()

    def train():
        harness.ready()
        while harness.running() and not traced():
            trainer.step()
        trainer.step()

    threading.Thread(target=train).start()
    while harness.running():
        time.sleep(0.01)


def slow_loader():
    def collate(rows):
        time.sleep(0.02)
        return torch.stack([row for (row,) in rows])

    trainer = Trainer()
    batches = iter(DataLoader(TensorDataset(torch.ones(1, 16).expand(10**6, 16)), 8, collate_fn=collate))
    loop(lambda: trainer.step(next(batches)))


def compiled():
    from torch._dynamo.utils import counters

    trainer = Trainer()
    trainer.model.compile(backend="aot_eager", fullgraph=True)
    with no_stderr():
        trainer.optimizer.step = torch.compile(trainer.optimizer.step, backend="eager")
        for _ in range(3):
            trainer.step()
    before = counters["frames"]["total"]
    loop(trainer.step)
    tell("compilations", [before, counters["frames"]["total"]])


def ranks():
    import datetime

    rank, store = int(sys.argv[2]), sys.argv[3]
    timeout = datetime.timedelta(seconds=120)  # for starting: only the loop's collectives get a short one
    store = torch.distributed.FileStore(store, 2)
    store.set(str(rank), "here")
    store.wait(["0", "1"], datetime.timedelta(seconds=120))
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
    trainer = Trainer()
    trainer.model = nn.parallel.DistributedDataParallel(trainer.model)
    trainer.step()
    torch.distributed.barrier()
    torch.distributed.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=5))
    harness.ready()
    going = torch.ones(1)
    while going:
        trainer.step()
        time.sleep(0.02)
        going.fill_(harness.running())
        torch.distributed.all_reduce(going, torch.distributed.ReduceOp.MIN)
    torch.distributed.destroy_process_group()


globals()[sys.argv[1]]()
