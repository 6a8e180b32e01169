import os
import platform
import re
import subprocess

from opprofd.daemon.linux.time_slice import SLICE_NS, short_slice_for_children


def childs_scheduling():
    """Its niceness, and its slice where the kernel shows one."""
    nice = subprocess.run(["nice"], capture_output=True, text=True, check=True).stdout
    shown = subprocess.run(["cat", "/proc/self/sched"], capture_output=True, text=True, check=False).stdout
    return int(nice), [int(ns) for ns in re.findall(r"se\.slice\s+:\s+(\d+)", shown)]


def test_only_children_started_meanwhile_get_the_short_slice_and_none_a_higher_priority():
    before = childs_scheduling()
    with short_slice_for_children():
        nice, slices = childs_scheduling()
    assert childs_scheduling() == before
    assert nice == before[0]
    kernel = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    if kernel >= (6, 12) and os.sched_getscheduler(0) == os.SCHED_OTHER:
        assert slices == [SLICE_NS] * len(before[1])
