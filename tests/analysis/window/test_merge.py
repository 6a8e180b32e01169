"""Merging is exact and associative, and History forgets detail but no time."""

from hypothesis import given
from hypothesis import strategies as st

from opprofd.analysis.window import end_unix_ns, spans_of, union
from opprofd.analysis.window.history import History
from opprofd.analysis.window.merge import merge, merge_all
from opprofd.analysis.window.stacks import decode_stacks
from tests.support.made_windows import arbitrary, sampled, spelled_out, window_lists


def plain(windows):
    return [spelled_out(window) for window in windows]


def times(windows):
    """Added up here, without the merge."""
    totals = {"duration": sum(window.duration_ns for window in windows)}
    for window in windows:
        stacks = decode_stacks(window.stack_table)
        rows = [(("stack", row.thread, stacks[row.stack]), row.wall_ns) for row in window.python.stacks]
        rows += [(("operator", row.name), row.self_ns) for row in window.native.operators]
        rows += [(("call", row.shapes, stacks[row.stack]), row.cpu.total_ns) for row in window.traced.calls]
        rows += [(("kernel", row.name), row.gpu.total_ns) for row in window.traced.kernels]
        rows += [(("thread", row.tid), row.cpu_ns) for row in window.host_figures.threads]
        for key, time_ns in [*rows, ("steps", window.steps.counted.total_ns)]:
            totals[key] = totals.get(key, 0) + time_ns
    return totals


@given(window_lists(), st.data())
def test_merging_in_any_order_and_grouping_gives_the_same(windows, data):
    shuffled = data.draw(st.permutations(windows))
    first, second = sorted(data.draw(st.integers(0, len(windows))) for _ in range(2))
    a, b, c = shuffled[:first], shuffled[first:second], shuffled[second:]
    expected = plain(merge(windows))
    assert plain(merge([*merge([*merge(a), *merge(b)]), *merge(c)])) == expected
    assert plain(merge([*merge(a), *merge([*merge(b), *merge(c)])])) == expected


@given(window_lists())
def test_merging_loses_no_time(windows):
    total = merge_all(windows)
    assert times([total]) == times(merge(windows)) == times(windows)
    assert spans_of(total) == union(span for window in windows for span in spans_of(window))


@given(window_lists())
def test_merging_keeps_the_extremes(windows):
    timings, total = [window.steps.counted for window in windows], merge_all(windows).steps.counted
    assert total.min_ns == min((timing.min_ns for timing in timings if timing.HasField("min_ns")), default=0)
    assert total.max_ns == max(timing.max_ns for timing in timings)


@given(st.integers(1, 120), st.integers(1, 4), st.integers(1, 3))
def test_history_holds_all_the_time_in_order(count, recent, per_level):
    windows = [arbitrary(sequence, sequence % 7) for sequence in range(1, count + 1)]
    history = History(recent, per_level)
    for window in windows:
        history.add(window)
    kept = history.windows()
    assert plain(merge(kept)) == plain(merge(windows))
    assert kept[-recent:] == windows[-recent:]
    assert [window.start_unix_ns for window in kept[1:]] == [end_unix_ns(window) for window in kept[:-1]]


def test_history_stays_small():
    history = History(recent=4, per_level=2)
    for sequence in range(1, 3000):
        history.add(sampled(sequence, step_ms=None))
    assert len(history.windows()) < 45
