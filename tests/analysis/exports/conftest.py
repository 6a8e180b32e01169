import pytest

from opprofd.analysis.loading import load
from tests.diagnosis import stored
from tests.support.export_profiles import hostile_windows, profile_of, training_windows
from tests.support.named_windows import communicating_windows

_RECORDED = ("chatty_leader", "deadlock", "shape_grows_traced", "slow_worker_on_one_rank", "keeps_outputs")
_FILES = ("fixtures/format1.opprof", "fixtures/traces/paddle_dynamic.json.gz", "promises/stored/hung.opprof")


@pytest.fixture(scope="session")
def every_kind_of_profile(pytestconfig):
    """Sampled and traced, with ranks, workers, a GPU and a hang, from the last release and from a trace file."""
    made = training_windows(), hostile_windows(), communicating_windows(), *map(stored.read, _RECORDED)
    return [*map(profile_of, made), *(load([pytestconfig.rootpath / "tests" / file]) for file in _FILES)]
