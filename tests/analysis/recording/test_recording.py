"""What is written comes back: whole, once, and the same through the roll-ups."""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opprofd.analysis.loading import load
from opprofd.analysis.recording import NodeHistory, RecordingWriter, default_path, latest
from opprofd.analysis.recording.files import size_on_disk
from opprofd.analysis.window import end_unix_ns
from opprofd.analysis.window.history import History
from opprofd.analysis.window.merge import merge
from opprofd.analysis.window.stacks import Frame, StackInterner
from opprofd.common.errors import NotFoundError, OpprofdError, UsageError
from opprofd.common.units import SECOND
from opprofd.protos.v1.common_pb2 import ROLE_WORKER, StackTable
from opprofd.protos.v1.common_pb2 import Frame as StoredFrame
from opprofd.protos.v1.window_pb2 import Window
from tests.support.cli import opprofd
from tests.support.made_windows import (
    INTERVAL_NS,
    START_NS,
    arbitrary,
    as_json,
    live_report,
    record,
    sampled,
    spelled_out,
)

HOUR_NS = 3600 * SECOND
LONG = 3600
SLOWS_AT = 777
HANGS_AT = 300


def stored(*files, **options):
    return [window for _, window in load(files, **options).windows()]


@pytest.fixture(scope="module")
def shuffled(tmp_path_factory):
    """Two ranks with every field set, of which a few windows came late, as after a reconnection."""
    windows = [
        arbitrary(n, n % 23 + rank, pid=100 + rank, rank=rank) for n in range(1, 201) for rank in (0, 1)
    ]
    path = tmp_path_factory.mktemp("shuffled") / "run.opprof"
    with RecordingWriter(path, is_latest=False) as writer:
        writer.add(windows[:50] + windows[60:90] + windows[50:60] + windows[90:])
    return path, windows


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    windows = [sampled(n, step_ms=500 if n < SLOWS_AT else 1000) for n in range(1, LONG + 1)]
    dump = windows[HANGS_AT].dump_series.add(host="n1", unix_ns=end_unix_ns(windows[HANGS_AT]))
    stack = StackInterner(dump.stack_table).index((Frame("wait_for_ever", "/w/stuck.py", 3),))
    dump.processes.add(process=windows[0].process).threads.add(name="MainThread", stack=stack)
    path = tmp_path_factory.mktemp("long") / "run.opprof"
    with RecordingWriter(path, is_latest=False) as writer:
        writer.add(windows)
    return path, windows


@given(st.integers(0, 199), st.integers(1, 200), st.sampled_from([(), (0,), (1,), (0, 1)]))
def test_any_range_equals_the_plain_merge(shuffled, first, count, ranks):
    path, windows = shuffled
    since, until = START_NS + first * INTERVAL_NS, START_NS + (first + count) * INTERVAL_NS
    wanted = [w for w in windows if since < end_unix_ns(w) <= until and w.process.rank in (ranks or (0, 1))]
    totals = load([path], since, until, ranks).totals
    assert list(map(spelled_out, totals)) == list(map(spelled_out, merge(wanted)))


def test_windows_come_back_as_they_were(shuffled):
    path, windows = shuffled
    assert stored(path) == windows


@pytest.mark.parametrize("count", [1, 157, 158, 700])
def test_the_report_equals_the_live_one(tmp_path, count):
    windows = [sampled(n) for n in range(1, count + 1)]
    profile = load([record(tmp_path / "run.opprof", windows)])
    assert as_json(profile.report) == live_report(windows)


def test_ended_workers_leave_the_history_as_they_do_live(tmp_path):
    windows, history = [sampled(n, pid=n, role=ROLE_WORKER) for n in range(1, 140)], History()
    for window in windows:
        window.last = True
        history.add(window)
    profile = load([record(tmp_path / "run.opprof", windows)])
    assert profile.history == history.windows() != windows
    assert len(profile.totals) == len(windows)


def test_a_long_history_is_bounded_yet_exact_where_the_job_changed(long_run):
    path, windows = long_run
    profile = load([path])
    history = profile.history
    assert len(history) < 400
    assert spelled_out(merge(history)[0]) == spelled_out(profile.totals[0]) == spelled_out(merge(windows)[0])
    assert windows[SLOWS_AT - 2] in history and windows[SLOWS_AT - 1] in history
    assert max(window.duration_ns for window in history) < 300 * SECOND
    assert load([path], "00:20Z", "00:24Z").history == windows[600:720]


def test_a_dump_outlives_the_roll_ups_and_is_shown(long_run):
    path, windows = long_run
    [holder] = [window for window in load([path]).history if window.dump_series]
    assert holder.spans and holder.dump_series == windows[HANGS_AT].dump_series
    assert "wait_for_ever  /w/stuck.py:3" in opprofd("report", path).stdout
    assert "--on-hang" in opprofd("report", path, "--view", "hangs", "--since", "1h").stdout


def test_stacks_are_stored_once(long_run):
    with closing(sqlite3.connect(long_run[0])) as database:
        assert database.execute("SELECT count(*) FROM stacks").fetchone() == (4,)


def test_fields_from_a_later_version_are_kept(tmp_path):
    unknown = b"\xfa\x3f\x05later"  # field 1023
    window = Window.FromString(sampled(1).SerializeToString() + unknown)
    window.python.stacks[0].MergeFromString(unknown)
    [read] = stored(record(tmp_path / "run.opprof", [window]))
    assert read.SerializeToString().count(unknown) == 2


def test_the_file_has_a_column_for_each_field_of_a_stack_table():
    """Only these are taken apart, so a new one needs a column in recording/schema.py."""
    assert list(StackTable.DESCRIPTOR.fields_by_name) == ["strings", "frames", "stacks"]
    assert list(StoredFrame.DESCRIPTOR.fields_by_name) == ["function", "file", "line"]


def test_a_window_counts_once_in_one_file_or_across_several(tmp_path):
    windows = [sampled(n) for n in range(1, 41)]
    first = record(tmp_path / "a.opprof", windows[:25] + windows[10:20])
    second = record(tmp_path / "b.opprof", windows[17:])
    assert stored(first) == windows[:25]
    assert stored(second, first, first) == stored(tmp_path) == windows
    assert spelled_out(load([first, second]).totals[0]) == spelled_out(merge(windows)[0])


def test_it_is_private_readable_while_written_and_then_one_file(tmp_path):
    path, umask = tmp_path / "a b?#%.opprof", os.umask(0)
    try:
        with RecordingWriter(path) as writer:
            writer.add([sampled(1)])
            early = load([path])
            writer.add([sampled(2)])
            assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o600}
            assert len(list(early.windows())) == 1 and len(stored(path)) == 2
            del early
    finally:
        os.umask(umask)
    assert len(stored(path)) == 2
    assert list(tmp_path.iterdir()) == [path]


def test_nothing_is_overwritten_unasked(tmp_path):
    path = tmp_path / "run.opprof"
    path.write_text("precious")
    (tmp_path / "link").symlink_to(tmp_path / "nowhere")
    for taken, overwrite in ((path, False), (tmp_path / "link", False), (tmp_path, True)):
        with pytest.raises(UsageError):
            RecordingWriter(taken, overwrite)
    assert path.read_text() == "precious"
    with RecordingWriter(path, overwrite=True) as writer:
        writer.add([sampled(1)])
    assert stored(path) == [sampled(1)]
    with pytest.raises(OpprofdError, match="No such file"):
        RecordingWriter(tmp_path / "missing" / "run.opprof")


def test_an_old_log_is_not_replayed_into_a_new_recording(tmp_path):
    with RecordingWriter(tmp_path / "old.opprof") as writer:
        writer.add([sampled(1)])
        writer.add([sampled(2)])
        shutil.copy(tmp_path / "old.opprof-wal", tmp_path / "new.opprof-wal")
    assert stored(record(tmp_path / "new.opprof", [sampled(9)])) == [sampled(9)]


def test_deleting_the_file_is_noticed(tmp_path):
    with RecordingWriter(tmp_path / "run.opprof") as writer:
        writer.path.unlink()
        writer.add([sampled(1)])
    assert "deleted" in writer.problem


def test_the_latest_recording_is_found_wherever_it_lies(tmp_path):
    with pytest.raises(NotFoundError):
        latest()
    default = record(default_path("../../x y;.py"), [sampled(1)])
    assert default.parent.stat().st_mode & 0o777 == 0o700 and "x-y" in default.name
    assert default_path("../../x y;.py") != default
    elsewhere = record(tmp_path / "run.opprof", [sampled(2)])
    assert stored() == [sampled(2)]
    elsewhere.unlink()
    assert latest() == default


def test_loading_a_recording_needs_no_numpy(long_run):
    code = "import sys; from opprofd.analysis.loading import load; load(sys.argv[1:], '-1m').report"
    subprocess.run(
        [sys.executable, "-c", f"{code}; assert 'numpy' not in sys.modules", long_run[0]], check=True
    )


class Clock:
    now_ns = START_NS

    def __call__(self):
        return self.now_ns


def feed(history, clock, sequences, **identity):
    for sequence in sequences:
        window = sampled(sequence, **identity)
        clock.now_ns = end_unix_ns(window)
        history.add([window])


def test_node_history_gives_a_range_of_one_attachment_after_a_restart(tmp_path):
    clock = Clock()
    for sequences in (range(1, 11), range(8, 21)):
        with closing(NodeHistory(tmp_path, 10**8, HOUR_NS, clock)) as history:
            feed(history, clock, sequences)
            feed(history, clock, sequences, pid=200, attachment="a2")
            history.add_events(f"c{sequences[0]}", b"events")
    found = history.windows("a1", START_NS + 4 * INTERVAL_NS, START_NS + 15 * INTERVAL_NS)
    assert list(found) == [sampled(n) for n in range(5, 16)]
    assert len(list(history.windows("", None, None))) == 40
    assert (history.events("c1"), history.events("c2")) == (b"events", None)
    assert len(stored(tmp_path)) == 40


def test_node_history_stays_under_its_size_and_keeps_the_newest(tmp_path):
    clock, limit = Clock(), 4_000_000
    with closing(NodeHistory(tmp_path, limit, 100 * HOUR_NS, clock)) as history:
        for sequence in range(1, 120):
            feed(history, clock, [sequence])
            history.add_events(f"c{sequence}", os.urandom(100_000))
            assert sum(map(size_on_disk, history.folder.glob("*.opprof"))) <= limit
        kept = [window.sequence for window in history.windows("a1")]
        assert kept == list(range(kept[0], 120)) and 10 < len(kept) < 40
        assert history.problem is None and history.events("c1") is None and history.events("c119")


def test_node_history_forgets_by_age_also_when_idle(tmp_path):
    clock = Clock()
    with closing(NodeHistory(tmp_path, 10**8, 160 * SECOND, clock)) as history:
        feed(history, clock, range(1, 301))
        assert [window.sequence for window in history.windows("a1")] == list(range(221, 301))
        assert len(stored(tmp_path)) < 110
        clock.now_ns += HOUR_NS
        history.sweep()
        assert not list(history.folder.iterdir())


def test_a_damaged_segment_does_not_hide_the_others(tmp_path):
    clock = Clock()
    with closing(NodeHistory(tmp_path, 10**8, HOUR_NS, clock)) as history:
        feed(history, clock, [1, 2])
        (history.folder / f"{START_NS:020d}.opprof").write_bytes(b"x" * 5000)
        assert len(list(history.windows("a1"))) == 2


def test_a_range_of_a_long_recording_is_read_though_steps_went_uncounted_for_a_while(tmp_path):
    windows = [sampled(sequence, 100 if sequence > 3 else None) for sequence in range(1, 201)]
    profile = load([record(tmp_path / "run.opprof", windows)], until="398s")
    assert profile.report.steps.count == 196 * 20
