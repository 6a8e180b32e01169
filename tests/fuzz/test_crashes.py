"""What fuzzing has found, each at its smallest."""

import json

import pytest

from opprofd.analysis.errors import OpprofdError, UsageError
from opprofd.analysis.units import parse_duration, parse_share, parse_size
from tests.analysis import test_captures as captures
from tests.fuzz.targets import TARGETS
from tests.fuzz.trial import accepts, capped


@pytest.mark.parametrize("parse", [parse_duration, parse_share, parse_size])
@pytest.mark.parametrize("text", ["9" * 20_000 + "?", "9" * 305 + "t"], ids=["cubic", "infinite"])
def test_a_long_number_is_refused_at_once(parse, text):
    with pytest.raises(UsageError), capped():
        parse(text, "--flag")


@pytest.mark.parametrize("command", ["a{99999999999999999999}", "(" * 3000], ids=["repeats", "nesting"])
def test_a_rule_whose_pattern_overwhelms_the_compiler(command, tmp_path):
    rules = json.dumps({"rules": [{"name": "r", "command": command}]}).encode()
    with pytest.raises(UsageError, match="not a regular expression"):
        TARGETS["rules"].read(rules, tmp_path)


def test_a_thread_id_below_zero(tmp_path):
    dump = [{"thread_id": 1, "os_thread_id": -(2**56), "owns_gil": False, "frames": []}]
    assert accepts(TARGETS["py_spy_dump"], json.dumps(dump).encode(), tmp_path)


def test_a_window_that_could_not_be_read_back_is_not_kept():
    with pytest.raises(OpprofdError, match="impossibly large"):
        captures.read(captures.trace("torch"), captures.notes("torch", steps=[(2**60, 2**60)]))
