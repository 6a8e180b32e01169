"""Uses `locals()` in the way that its argument names, until it has done so in a traced step."""

import sys
import time

import harness
import torch


def log(step, loss):
    pass


def loop(step, loss):
    for _name, _value in locals().items():
        pass


def forward(step, loss):
    arguments = locals()
    log(**arguments)


model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
traced_steps = 0
while harness.running() and (not traced_steps or sys.gettrace()):
    loss = model(torch.ones(4, 8)).sum()
    loss.backward()
    optimizer.step()
    globals()[sys.argv[1]](traced_steps, loss)
    traced_steps += sys.gettrace() is not None
    time.sleep(0.01)
