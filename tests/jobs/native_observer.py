"""Stands in for the daemon as a process of its own, to be restricted, stopped or killed.

It samples the process given first until the rows in $ROWS have samples, or the source is off, or it is told
to stop; then it prints what it saw as JSON. The other arguments are restrictions and options.
"""

import ctypes
import json
import os
import resource
import sys
import time

import harness
from seccomp import SYS_PERF_EVENT_OPEN, SYS_PTRACE, bar

from opprofd.analysis.window import Draft
from opprofd.analysis.window.merge import merge_all
from opprofd.daemon.sources import native
from opprofd.daemon.sources.base import Plan
from opprofd.daemon.targets.target import Target
from opprofd.protos.v1.inspect_pb2 import SOURCE_STATE_OFF

NOBODY = 65534
PR_SET_DUMPABLE = 4
SYSCALLS = {"bar-perf": SYS_PERF_EVENT_OPEN, "bar-ptrace": SYS_PTRACE}
libc = ctypes.CDLL(None)


def restrict(options):
    for option in set(options) & set(SYSCALLS):
        bar(SYSCALLS[option])
    if "no-memlock" in options:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, 0))
    if "nobody" in options:
        os.setgid(NOBODY)
        os.setuid(NOBODY)
        libc.prctl(PR_SET_DUMPABLE, 1, 0, 0, 0)


def main():
    target, options, plan = Target(int(sys.argv[1])), sys.argv[2:], Plan(native_hz=1000)
    wanted = json.loads(os.environ["ROWS"])
    restrict(options)
    source = native.NativeSource(
        target, never_pause="never-pause" in options, force_ptrace="ptrace" in options
    )
    source.start(plan)
    harness.ready()
    total = merge_all([])
    while harness.running():
        time.sleep(0.2)
        draft = Draft()
        source.collect(draft, plan)
        total, (status,) = merge_all([total, draft.window]), draft.window.sources
        rows = {row.name: row.self_ns for row in total.native.operators}
        if status.samples:
            harness.say("sampled")
        if status.state == SOURCE_STATE_OFF or all(rows.get(name, 0) >= wanted[name] for name in wanted):
            break
    source.close()
    item = native.check(target)
    result = {name: getattr(status, name) for name in ("state", "reason", "remedy", "method")}
    result.update(rows=rows, check_state=item.state, check_detail=item.reason)
    result["with_lines"] = sorted({row.name for row in total.native.lines if row.stack})
    result["reasons"] = [row.reason for row in total.sources]
    harness.say(json.dumps(result))


main()
