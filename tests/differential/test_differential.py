"""A seeded slice of the differential suite, and proof that the suite tells one run from another."""

import sys

from tests.differential.comparing import Verdict, compare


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
