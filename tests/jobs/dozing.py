"""A loop that costs next to nothing, for tests that need several jobs at once."""

import time

import harness

harness.ready()
while harness.running():
    time.sleep(0.05)
harness.say("done")
