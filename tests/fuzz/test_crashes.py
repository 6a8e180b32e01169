"""What fuzzing has found, each at its smallest."""

import json

import pytest

from opprofd.common.errors import OpprofdError, UsageError
from opprofd.common.units import parse_duration, parse_share, parse_size
from opprofd.protos.v1.window_pb2 import Window
from tests.analysis.traces import test_captures as captures
from tests.fuzz.catalogue import TARGETS
from tests.fuzz.mutating import SEPARATOR
from tests.fuzz.targets.recordings import window_seeds, with_windows
from tests.fuzz.targets.showing import show
from tests.fuzz.trial import accepts, capped


@pytest.mark.parametrize("parse", [parse_duration, parse_share, parse_size])
@pytest.mark.parametrize("text", ["9" * 20_000 + "?", "9" * 305 + "t"], ids=["cubic", "infinite"])
def test_a_long_number_is_refused_at_once(parse, text):
    with pytest.raises(UsageError), capped():
        parse(text, "--flag")


@pytest.mark.parametrize(
    "command", ["a{99999999999999999999}", "(" * 3000, "(?a)(?u)x"], ids=["repeats", "nesting", "flags"]
)
def test_a_rule_whose_pattern_overwhelms_the_compiler(command, tmp_path):
    rules = json.dumps({"rules": [{"name": "r", "command": command}]}).encode()
    with pytest.raises(UsageError, match="not a regular expression"):
        TARGETS["rules"].read(rules, tmp_path)


@pytest.mark.parametrize(
    "impossible",
    [
        {"host_figures": {"rss_bytes": {"max": float("inf"), "weight_ns": 1}}},
        {"host_figures": {"rss_bytes": {"weighted_sum": float("nan"), "weight_ns": 1}}},
        {"duration_ns": 2**63 - 1},
    ],
)
def test_a_recording_with_an_impossible_number(impossible, tmp_path):
    with pytest.raises(OpprofdError, match="is damaged"):
        show(recording_with(impossible, tmp_path), tmp_path)


def recording_with(fields, folder):
    """Protobuf merges messages that are joined."""
    parts = window_seeds(folder)[0].split(SEPARATOR)
    return with_windows([part + Window(**fields).SerializeToString() for part in parts], folder)


def test_a_long_config_is_judged_in_time(tmp_path):
    unknown_keys, same_ranks = {f"k{n}": 1 for n in range(70_000)}, {"rank": ",".join(["0-4095"] * 140_000)}
    assert not accepts(TARGETS["config"], json.dumps(unknown_keys).encode(), tmp_path)
    assert accepts(TARGETS["config"], json.dumps(same_ranks).encode(), tmp_path)


def test_a_thread_id_below_zero(tmp_path):
    dump = [{"thread_id": 1, "os_thread_id": -(2**56), "owns_gil": False, "frames": []}]
    assert accepts(TARGETS["py_spy_dump"], json.dumps(dump).encode(), tmp_path)


def test_a_window_that_could_not_be_read_back_is_not_kept():
    with pytest.raises(OpprofdError, match="impossibly large"):
        captures.read(captures.trace("torch"), captures.notes("torch", steps=[(2**60, 2**60)]))
