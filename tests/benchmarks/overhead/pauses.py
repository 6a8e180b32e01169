"""The times at which a job that never waits was put to sleep, as the job itself saw them."""

from opprofd.common.units import SECOND
from tests.benchmarks.overhead.profilers import PROFILERS

# The 99th percentile has an upper bound only with some hundreds of pauses.
SECONDS = {"control": 1, "opprofd": 4, "opprofd by ptrace": 6, "py-spy": 1, "py-spy --native": 2, "Austin": 1}


def watch(name, client, twin):
    with PROFILERS[name](client, twin) as attachment, twin.running():
        (pauses_ns,) = twin.call("pauses", SECONDS[name] * SECOND)
    found = {"profiler": name, "seconds": SECONDS[name], "pauses_ns": pauses_ns}
    if attachment:
        found["methods"] = attachment.methods
    return found
