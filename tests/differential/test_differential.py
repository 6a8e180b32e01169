"""A seeded slice of the differential suite, and proof that the suite tells one run from another."""

import sys

import pytest

from tests.differential.comparing import Verdict, compare, judge
from tests.differential.running import Outcome
from tests.support.needs import need_module, need_tool, need_torch_python

pytestmark = pytest.mark.timeout(900)  # each test starts PyTorch several times over

SEED = 0


def check(python, sample, pattern=""):
    results = compare(python, list(sample), SEED, pattern, sample)
    assert {name.partition("/")[0] for name in results} == {*sample, "process"}
    allowed = (Verdict.SAME, Verdict.PARTLY_TRACED, Verdict.KNOWN_LIMIT)
    faults = [
        f"{name}: {result.verdict.value}\n{result.detail}"
        for name, result in results.items()
        if result.verdict not in allowed
    ]
    assert not faults, "\n\n".join(faults)
    assert sum(result.verdict is Verdict.PARTLY_TRACED for result in results.values()) <= len(results) // 10


def test_pytorchs_samples_and_small_programs_are_unharmed():
    need_module("expecttest")
    check(sys.executable, {"modules": 20, "optimizers": 6, "features": 16, "interpreter": 20, "endings": 1})


def test_a_window_does_not_end_inside_the_profiler():
    check(sys.executable, {"features": None}, "runs_much_python_to_give_its_sizes")


@pytest.mark.matrix
def test_the_frameworks_are_unharmed():
    need_module("transformers")
    need_module("lightning")
    need_tool("g++")
    pattern = "fsdp2_moved|inductor|trainer_accumulates|lightning_fits"
    check(sys.executable, {"sharded": 1, "compiled": 1, "trainers": 2}, pattern)


@pytest.mark.matrix
@pytest.mark.parametrize("version", ["3.10", "3.14"])
def test_the_oldest_and_the_newest_python_are_unharmed(version):
    check(need_torch_python(version), {"features": 4, "interpreter": None})


def test_a_program_that_no_window_held_does_not_pass():
    outside = Outcome({"result": "1"}, noted_unix_ns=[5], notes_in_windows=0)
    assert judge("modules/any", outside, outside, outside).verdict is Verdict.UNTRACED


def test_each_kind_of_difference_is_found():
    results = compare(sys.executable, ["controls"])
    assert {name.partition("/")[2]: result.verdict for name, result in results.items()} == {
        "same": Verdict.SAME,
        "last_bit": Verdict.DIFFERS,
        "prints": Verdict.DIFFERS,
        "warns": Verdict.DIFFERS,
        "keeps_memory": Verdict.DIFFERS,
        "frees_late": Verdict.DIFFERS,
        "random": Verdict.UNSTEADY,
        "random_and_prints": Verdict.DIFFERS,
        "raises": Verdict.FAILS_BARE,
        "hides": Verdict.PARTLY_TRACED,
        "exits": Verdict.DIFFERS,
        "start": Verdict.SAME,
        "exit": Verdict.SAME,
    }
