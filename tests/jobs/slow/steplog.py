"""What the jobs of this folder share. Each has one planted fault, which FIXED=1 cures.

A job writes `step UNIX_TIME` as each step ends, and `ready` after its first few. Where a step has several
backward passes it also writes `pass UNIX_TIME` for each. It ends when the harness says so.
"""

import os
import sys
import time

sys.path.append(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))

import harness

FIXED = os.environ.get("FIXED") == "1"
_steps = 0


def log(word):
    harness.say(f"{word} {time.time():.6f}")


def step_ended(ready_after=2):
    global _steps
    _steps += 1
    log("step")
    if _steps == ready_after:
        harness.ready()
    if not harness.running():
        sys.exit()
