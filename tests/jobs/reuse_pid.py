"""Watches a process, ends it, and starts another under the same PID. Needs a PID namespace of its own."""

import ctypes
import os
import signal
import struct
import time

from opprofd.daemon.sources.python.snapshot import take_snapshot
from opprofd.daemon.targets.job import JobWatcher

SYS_CLONE3 = 435
PID = 4242
# struct clone_args, of which only exit_signal, set_tid and set_tid_size are set.
CLONE_ARGS = struct.Struct("32xQ24xQQ")


def start_as(pid):
    wanted = ctypes.c_int(pid)
    arguments = CLONE_ARGS.pack(signal.SIGCHLD, ctypes.addressof(wanted), 1)
    child = ctypes.PyDLL(None).syscall(SYS_CLONE3, arguments, ctypes.c_size_t(CLONE_ARGS.size))
    if child == 0:
        time.sleep(60)
        os._exit(0)
    time.sleep(0.05)  # start times are kept in ticks
    return child


watcher = JobWatcher([start_as(PID)], take_snapshot)
(target,) = watcher.poll()
os.kill(PID, signal.SIGKILL)
os.waitpid(PID, 0)
print(
    "reused",
    start_as(PID) == PID,
    "alive",
    target.alive(),
    "new",
    watcher.poll(),
    "finished",
    watcher.finished(),
)
