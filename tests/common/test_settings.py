import pytest
from hypothesis import given
from hypothesis import strategies as st

from opprofd.common.errors import UsageError
from opprofd.common.settings import SETTINGS, check_settings, make_settings, parse_ranks
from opprofd.common.units import SECOND, parse_duration, parse_share, parse_size
from opprofd.protos.v1.service_pb2 import Settings


@given(st.integers(0, 99), st.integers(0, 59), st.integers(1, 59))
def test_durations_add_their_terms(hours, minutes, seconds):
    total = hours * 3600 + minutes * 60 + seconds
    assert (
        parse_duration(f"{hours}h{minutes}m {seconds}S", "-d")
        == parse_duration(str(total), "-d")
        == total * SECOND
    )


@pytest.mark.parametrize("parse", [parse_duration, parse_share, parse_size])
@given(text=st.text("0123456789.-e%smhGiB nan", max_size=8))
def test_any_text_gives_a_number_or_names_the_flag(parse, text):
    try:
        assert parse(text, "--flag") >= 0
    except UsageError as error:
        assert error.cause.startswith("--flag") and error.remedy


def test_flags_win_over_a_config_and_leave_the_rest_of_it():
    base = Settings(
        rate_hz=10, duration_ns=SECOND, ranks=[5], trace={"memory": True, "schedule": {"record": 2}}
    )
    settings = make_settings(base, rate=20, rank="0,2-3", trace_steps=4)
    assert settings == Settings(
        rate_hz=20, duration_ns=SECOND, ranks=[0, 2, 3], trace={"memory": True, "steps": 4}
    )


def test_nothing_is_traced_unless_it_was_asked_for():
    assert not make_settings(rate=5, on_hang="60s").HasField("trace")
    assert make_settings(trace=True).HasField("trace")
    assert make_settings(on_slow="1.5x", trace_steps=2).trace.on_request


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 9)), min_size=1))
def test_ranks_are_the_union_of_their_ranges(spans):
    text = ",".join(f"{first}-{first + more}" for first, more in spans)
    assert parse_ranks(text) == sorted({first + i for first, more in spans for i in range(more + 1)})


def test_a_rank_flag_replaces_the_ranks_of_a_config_and_zero_is_a_rank():
    assert make_settings(Settings(ranks=[1, 2]), rank=[0]).ranks == [0]


@pytest.mark.parametrize("key", [key for key, setting in SETTINGS.items() if setting.range])
def test_the_daemon_checks_each_range_too(key):
    fields, fault = ("train.py", "not understood") if key == "step" else (-1, "out of range")
    for name in reversed(SETTINGS[key].field.split(".")):
        fields = {name: fields}
    with pytest.raises(UsageError, match=f"{SETTINGS[key].flag} is {fault}"):
        check_settings(Settings(**fields))
