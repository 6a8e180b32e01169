"""A short, seeded pass over every target, and the fuzzer's own checks."""

import itertools
import re
import subprocess
import sys

import pytest

from tests.fuzz import trial
from tests.fuzz.catalogue import TARGETS
from tests.fuzz.mutating import mutants
from tests.fuzz.targets.base import Target
from tests.fuzz.worker import Worker

ROUNDS = {"trace": 25, "capture": 80, "recording": 20, "recording_cells": 8, "recording_windows": 6}


@pytest.mark.parametrize("name", TARGETS)
def test_changed_inputs_give_a_result_or_a_refusal(name, tmp_path):
    target = TARGETS[name]
    seeds = target.seeds(tmp_path)
    inputs = itertools.islice(mutants(target, seeds, seed=1), len(seeds) + ROUNDS.get(name, 200))
    accepted = [trial.accepts(target, data, tmp_path) for data in inputs]
    assert all(accepted[: len(seeds)])


def test_the_caps_hold():
    with pytest.raises(trial.TooSlowError), trial.capped(cpu_s=0.05):
        re.fullmatch("(a*)*b", "a" * 60)
    with pytest.raises(MemoryError), trial.capped():
        bytearray(2 * trial.MOST_MEMORY_BYTES)


def test_the_smallest_input_of_each_kind_of_crash_is_kept(tmp_path):
    (tmp_path / "crashes").mkdir()
    worker = Worker(Target(None, None, lambda data, _: 1 / int(data), (ValueError,)), tmp_path)
    for data in (b"000", b"1", b"0", b"x", b"00"):
        worker.attempt(data)
    assert (tmp_path / "counts").read_text() == '{"crashed": 3, "accepted": 1, "refused": 1}'
    assert (tmp_path / "crashes" / "ZeroDivisionError-test_targets-lambda").read_bytes() == b"0"


def test_the_command(tmp_path):
    options = ["rules", "--engine", "blind", "--seconds", "1", "--folder", tmp_path]
    table = subprocess.check_output([sys.executable, "-m", "tests.fuzz", *options], text=True)
    assert re.search(r"^rules +[1-9]\d* .* 0 +0$", table, re.MULTILINE)
