"""The verdict on a job of two nodes while it is being watched."""

import pytest

from opprofd.analysis.findings import diagnose
from opprofd.analysis.report.processes import NodeRow
from opprofd.cli.live.state import LiveState
from opprofd.protos.v1.service_pb2 import StreamWindowsResponse
from opprofd.protos.v1.verdict_pb2 import OUTCOME_NO_BOTTLENECK, Verdict
from tests.diagnosis import stored


def watched(case, latest=None):
    """Each rank is on a node of its own, whose daemon has judged all of that rank's windows."""
    state = LiveState()
    for rank in (0, 1):
        own = [w for w in stored.read(case) if w.process.HasField("rank") and w.process.rank == rank]
        for window in own:
            window.host = window.attachment_id = f"n{rank}"
        for window in own[latest:]:
            message = StreamWindowsResponse(attachment_id=f"n{rank}", windows=[window], verdict=diagnose(own))
            state.add(message, f"n{rank}:7878")
    return state


def test_a_node_that_is_down_no_longer_counts_as_observed():
    state = watched("slow_shard")
    assert state.report(stacks=False).findings[0].kind == "straggler"
    state.collector.nodes = [NodeRow("n1:7878", "n1", False, "no answer", 0)]
    stale = Verdict(outcome=OUTCOME_NO_BOTTLENECK, headline="as it was a minute ago")
    state.add(StreamWindowsResponse(attachment_id="n0", verdict=stale), "n0:7878", "n0")
    verdict = state.report(stacks=False).verdict
    assert verdict.outcome == "finding" and verdict.headline.endswith("only 1 of 2 ranks is observed")


@pytest.mark.parametrize(("latest", "begins"), [(-1, "as n0 saw it, no progress"), (None, "no progress")])
def test_a_hang_that_the_daemons_know_of_shows_from_the_first_window(latest, begins):
    verdict = watched("one_never_arrives", latest).report(stacks=False).verdict
    assert verdict.outcome == "hung" and verdict.headline.startswith(begins)


def test_a_hang_is_as_old_as_the_daemons_know_it_to_be():
    late, whole = (watched("one_never_arrives", latest).report(stacks=False) for latest in (-3, None))
    assert "saw it" not in late.verdict.headline
    assert late.findings[0].since_unix_ms == pytest.approx(whole.findings[0].since_unix_ms, abs=1)
    assert late.verdict.headline.partition(":")[0] == whole.verdict.headline.partition(":")[0]
