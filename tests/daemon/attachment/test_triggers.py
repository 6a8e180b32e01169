from opprofd.analysis.findings import diagnose
from opprofd.common.units import SECOND
from opprofd.daemon.attachment.triggers import Triggers
from opprofd.protos.v1.inspect_pb2 import JobDump
from opprofd.protos.v1.service_pb2 import Settings
from tests.support.scripted_loops import backward, forward, healthy, plain, sample, saving, steps

STEP = healthy(200)


def traced_at_s(*processes):
    """When a trace was asked for."""
    requests, times = [], []
    triggers = Triggers(Settings(on_slow=1.5), lambda: requests.append(1), JobDump)
    for windows in zip(*processes, strict=True):
        triggers.observe(list(windows))
        times += [2 * windows[0].sequence] * (len(requests) - len(times))
    return times


def dumped_at_s(windows):
    triggers = Triggers(Settings(on_hang_ns=10 * SECOND), None, JobDump)
    for window in windows:
        triggers.observe([window])
    return [2 * window.sequence for window in windows if window.dump_series]


def test_one_slowdown_takes_one_trace_for_all_ranks():
    ranks = [sample(steps(STEP, 20), 80, then=healthy(450), pid=pid, rank=pid) for pid in (1, 2, 3)]
    (at_s,) = traced_at_s(*ranks)
    assert 20 < at_s <= 28


def test_an_evaluation_or_a_checkpoint_takes_none():
    script = [*steps(STEP, 10), forward(7000, line=30), *steps(STEP, 10), saving(7000)]
    assert traced_at_s(sample(script, 120)) == []


def test_each_stall_saves_stacks_once():
    windows = sample([*steps(STEP, 10), plain(29_000)], 86)
    first, second = dumped_at_s(windows)
    assert 20 <= first <= 24 and 58 <= second <= 64
    (hang,) = (finding for finding in diagnose(windows).findings if finding.kind == "hang")
    assert hang.message.startswith("earlier, no progress") and hang.function == "extra"


def test_a_long_computation_saves_none():
    assert dumped_at_s(sample([forward(20_000), backward(40_000)], 120)) == []
