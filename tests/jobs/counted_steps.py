"""Runs known numbers of steps under a tracing session that wants no window, and says what it counted."""

import json

import harness
import torch
from torch.utils.data import DataLoader

from opprofd.agent.tracing import TraceSession

STEPS = 10
_WATCH = {"type": "watch", "memory": False, "gpu": None, "nsight": False, "longest_step_ns": 10**11}


class Nested(torch.optim.SGD):
    def step(self):
        return super().step()


def count(name, step, midway=lambda: None):
    messages = []
    session = TraceSession(lambda message, _: messages.append(message))
    session.handle(_WATCH)
    for number in range(1 + STEPS):  # the first began before the session
        if number == STEPS // 2:
            midway()
        step()
    session.close()
    rows = [row for message in messages for row in message.get("rows", ())]
    harness.say(f"{name} {json.dumps([len(rows), sum(bool(reader_ns) for _, _, reader_ns, _ in rows)])}")


def main():
    harness.ready()
    parameters = [torch.zeros(2, requires_grad=True)]
    batches = iter(DataLoader(range(1000)))
    # From the first instance of its base class on, a nested step calls the hooks twice.
    count("nested", Nested(parameters).step, midway=lambda: torch.optim.SGD(parameters))
    first, second = torch.optim.SGD(parameters), torch.optim.SGD(parameters)

    def plain():
        next(batches)
        first.step()

    count("plain", plain)
    count("alternating", lambda: (first.step(), second.step()))

    converted = []
    convert = torch._dynamo.convert_frame.ConvertFrame.__call__

    def noting(self, frame, *args, **kwargs):
        converted.append(frame.f_code.co_filename)
        return convert(self, frame, *args, **kwargs)

    torch._dynamo.convert_frame.ConvertFrame.__call__ = noting
    count("compiled", torch.compile(plain, backend="eager"))
    harness.say(f"converted {json.dumps(converted)}")


main()
