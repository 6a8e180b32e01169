"""Keeps compiling functions that land at one address in turn, beside one that stays. Python 3.8 syntax."""

import harness
import numpy as np

X = np.linspace(1, 2, 200_000)
SOURCE = "def passing(f, x):\n    f(x)\n"


def stay():
    np.tanh(X)  # numpy.tanh


harness.ready()
while harness.running():
    for name in ("sin", "cos"):
        names = {}
        exec(compile(SOURCE, f"numpy.{name}", "exec"), names)
        names.pop("passing")(getattr(np, name), X)
        stay()
