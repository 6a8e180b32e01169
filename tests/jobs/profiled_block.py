"""Traces three steps of its own with `opprofd.client.profile`. Arguments: the framework, and an output folder."""

import contextlib
import importlib
import json
import sys

from opprofd.client import profile

framework, folder = importlib.import_module(sys.argv[1]), sys.argv[2]
model = framework.nn.Linear(16, 4)
if sys.argv[1] == "torch":
    optimizer = framework.optim.SGD(model.parameters(), lr=0.1)
else:
    optimizer = framework.optimizer.SGD(0.1, model.parameters())


def step():
    model(framework.ones([8, 16])).sum().backward()
    optimizer.step()


with profile(f"{folder}/run.opprof") as block:
    for _ in range(3):
        step()
for name in ("run.html", "run.json", "run.pprof", "run.speedscope.json", "run.folded", "run.csv"):
    block.export(f"{folder}/{name}")
with open(f"{folder}/report", "wb") as file:
    file.write(block.report.to_json())

with contextlib.suppress(ZeroDivisionError), profile(output=f"{folder}/raised", format="chrome"):
    step()
    print(1 / 0)
with open(f"{folder}/raised") as file:
    print("events", len(json.load(file)["traceEvents"]))
