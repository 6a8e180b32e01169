"""A cheap task that notes SIGUSR1, and ends on `stop` or `stop-RANK`. The argument is its exit code."""

import os
import signal
import sys
import time

import harness

rank = os.environ["SLURM_PROCID"]
signal.signal(signal.SIGUSR1, lambda *_: harness.say("got USR1"))
harness.ready()
while harness.running() and not harness.told(f"stop-{rank}"):
    time.sleep(0.05)
harness.say(f"rank {rank} ends")
sys.exit(int(sys.argv[1]) if sys.argv[1:] and harness.told("stop") else 0)
