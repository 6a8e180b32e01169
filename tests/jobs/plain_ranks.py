"""A launcher of idle ranks, as many as the argument says. On `change`, a rank takes another user id."""

import os
import subprocess
import sys

import harness

NOBODY = 65534


def rank():
    harness.say(f"rank {os.environ['RANK']} is {os.getpid()}")
    harness.ready()
    harness.wait_for("change")
    if harness.running() and os.environ["RANK"] == "1":
        os.setresuid(NOBODY, NOBODY, NOBODY)
    harness.wait_for("stop")


def launch(count):
    environments = [dict(os.environ, RANK=str(number), WORLD_SIZE=str(count)) for number in range(count)]
    for child in [subprocess.Popen([sys.executable, *sys.argv], env=env) for env in environments]:
        child.wait()


rank() if "RANK" in os.environ else launch(int(sys.argv[1]))
