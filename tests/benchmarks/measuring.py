"""What the benchmarks share."""

import os
from pathlib import Path


def verdict(figure, met):
    print(f"{'met   ' if met else 'MISSED'}  {figure}", flush=True)


def tree_cpu_s(process):
    """CPU time of a psutil process and of all its descendants, living or reaped."""
    while True:
        try:
            members = [process, *process.children(recursive=True)]
            ticks = sum(sum(map(int, _stat(member.pid)[11:15])) for member in members)
        except OSError:
            continue
        if members == [process, *process.children(recursive=True)]:  # or a child may have been counted twice
            return ticks / os.sysconf("SC_CLK_TCK")


def _stat(pid):
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
