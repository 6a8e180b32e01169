"""The soaks at sizes that take seconds. The kill soak's is in tests/daemon/test_loading_safety.py."""

import contextlib
import os

import pytest

from tests.soaks import cycles, week
from tests.soaks.growth import Readings, holdings, require_flat


def test_a_leak_is_noticed():
    readings = Readings()
    with contextlib.ExitStack() as leaked:
        for _ in range(8):
            leaked.enter_context(open(os.devnull))
            readings.add("test", holdings(os.getpid()))
    with pytest.raises(AssertionError, match="test: descriptors"):
        require_flat(readings.trends({}))


def test_attaching_again_and_again_leaves_nothing_behind():
    warming_up = {"job: memory, MB": 5, "job: mappings": 16, "daemon: memory, MB": 30, "daemon: mappings": 40}
    seen = cycles.soak(6, 2, cycles.ALLOWED | warming_up)
    assert seen["traced cycles"] == 2 and seen["native samples by ptrace"]


def test_a_daemon_on_a_fast_clock_keeps_its_history_in_bounds():
    assert week.soak(week.FEWEST_DAYS)["readings"] >= 8
