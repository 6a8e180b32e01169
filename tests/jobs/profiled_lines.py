"""Trains one of line_models.py under torch.profiler, and writes the self times by operator and line to `expected`.

Each statement runs inside a profiler's range that bears its line. The range is C code, so the frames stay as they
are. The bursts are those of profiled_steps.py.
"""

import ast
import collections
import json
import os
import sys
import warnings

import harness
import torch

MODELS = os.path.join(os.path.dirname(os.path.abspath(__file__)), "line_models.py")


class Ranges(ast.NodeTransformer):
    def visit(self, node):
        self.generic_visit(node)
        if not isinstance(node, (ast.Assign, ast.Expr, ast.Return, ast.For)):
            return node
        marked = ast.parse(f"with _range('line {node.lineno}'): pass").body[0]
        for part in ast.walk(marked):
            part.lineno = part.end_lineno = node.lineno
        marked.body = [node]
        return marked


def self_times(events):
    self_ns, enclosing = collections.Counter(), [(float("inf"), None, None)]
    spans = ((event.start_ns(), -event.duration_ns(), event.name()) for event in events)
    for start, minus_ns, name in sorted(span for span in spans if span[2].startswith(("aten::", "line "))):
        while enclosing[-1][0] <= start:
            enclosing.pop()
        _, caller, line = enclosing[-1]
        if name.startswith("line "):
            enclosing.append((start - minus_ns, None, int(name.split()[1])))
        else:
            self_ns[caller, line] += minus_ns
            self_ns[name, line] -= minus_ns
            enclosing.append((start - minus_ns, name, line))
    return [(name, line, ns) for (name, line), ns in self_ns.items() if name]


def main():
    warnings.simplefilter("ignore")
    names = {"_range": torch._C._profiler._RecordFunctionFast, "__name__": "line_models"}
    with open(MODELS) as source:
        exec(compile(Ranges().visit(ast.parse(source.read())), MODELS, "exec"), names)
    model = names["MODELS"][sys.argv[1]]()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
    for _ in range(3):
        names["step"](model, optimizer)
    harness.ready()
    burst = 0
    while harness.running():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            harness.say(f"armed {burst}.")
            harness.wait_for(f"go {burst}")
            while harness.running() and not harness.told(f"halt {burst}"):
                names["step"](model, optimizer)
            harness.say(f"halted {burst}.")
            harness.wait_for(f"add {burst}")
        with open(os.path.join(os.environ["JOB_FOLDER"], f"expected {burst}"), "w") as file:
            json.dump(self_times(profiler.profiler.kineto_results.events()), file)
        burst += 1


main()
