"""What is kept for a long time stays bounded, and says what it cut."""

import os
import sqlite3
from contextlib import closing

import pytest
from hypothesis import given

from opprofd.analysis.loading import load
from opprofd.analysis.recording import RecordingWriter, tidy_recordings
from opprofd.analysis.recording.places import recordings_folder
from opprofd.analysis.report import build_report
from opprofd.analysis.window import OTHER, end_unix_ns
from opprofd.analysis.window.history import MOST_ROWS, History
from opprofd.analysis.window.merge import merge_all
from opprofd.analysis.window.running_totals import EARLIER_WORKERS, RunningTotals
from opprofd.analysis.window.stacks import Frame, decode_stacks
from opprofd.analysis.window.trim import trimmed
from opprofd.protos.v1.common_pb2 import ROLE_WORKER
from tests.support.cli import opprofd
from tests.support.disks import small_disk
from tests.support.made_windows import MAIN, blank, record, sampled, spelled_out, window_lists


def ever_new(sequence, rows=40):
    """One lasting stack of the training thread, and threads that each live for one window."""
    draft = blank(sequence)
    stacks = draft.window.python.stacks
    stacks.add(tid=1, training=True, stack=draft.stacks.index((MAIN,)), wall_ns=1)
    for tid in range(sequence * rows, (sequence + 1) * rows):
        stack = draft.stacks.index((MAIN, Frame("work", "/w/train.py", tid)))
        stacks.add(tid=tid, thread=f"Thread-{tid}", stack=stack, wall_ns=1000)
    return draft.window


def sums(window):
    return (
        sum(row.wall_ns for row in window.python.stacks if row.training),
        sum(row.wall_ns for row in window.python.stacks),
        sum(row.self_ns for row in window.native.operators),
        sum(row.cpu_ns for row in window.host_figures.threads),
        sum(row.cpu.total_ns for row in window.traced.calls),
        sum(row.gpu.total_ns for row in window.traced.kernels),
        window.duration_ns,
        end_unix_ns(window),
    )


@given(window_lists())
def test_trimming_loses_no_time(windows):
    cut = trimmed(merge_all(windows), 1)
    assert sums(cut) == sums(merge_all(windows))
    assert len(cut.python.stacks) <= 3 and len(cut.traced.calls) <= 2


def test_history_keeps_the_training_thread_and_adds_up_the_lightest_rows():
    history, windows = History(recent=1, per_level=1), [ever_new(n) for n in range(1, 100)]
    for window in windows:
        history.add(window)
    oldest = history.windows()[0]
    stacks = decode_stacks(oldest.stack_table)
    assert len(oldest.python.stacks) == MOST_ROWS + 1 and len(stacks) == MOST_ROWS + 2
    assert [stacks[row.stack] for row in oldest.python.stacks if row.training] == [(MAIN,)]
    assert [stacks[row.stack][0].function for row in oldest.python.stacks if row.thread == OTHER] == [OTHER]
    assert sums(merge_all(history.windows())) == sums(merge_all(windows))


def test_history_forgets_the_trainers_that_ended_first():
    history = History(ended_trainers=2)
    for pid in range(1, 6):
        window = sampled(pid, pid=pid)
        window.last = pid > 1
        history.add(window)
    assert [window.process.pid for window in history.windows()] == [1, 4, 5]


def test_live_totals_stop_growing_and_lose_no_time():
    totals, windows = RunningTotals(most_rows=50, ended_workers=2), []
    for number in range(1, 30):
        windows += [ever_new(number), sampled(number, pid=200 + number, role=ROLE_WORKER)]
        windows[-1].last = True
    for window in windows:
        totals.add(window)
        assert all(len(total.python.stacks) <= 3 * 50 for total in totals.windows())
    assert sums(merge_all(totals.windows())) == sums(merge_all(windows))
    processes = [(row.pid, row.name) for row in build_report(totals.windows()).processes]
    assert processes == [(100, "train.py"), (0, EARLIER_WORKERS), (228, "train.py"), (229, "train.py")]


def test_roll_ups_that_save_nothing_are_left_out_and_totals_stay_exact(tmp_path):
    windows = [ever_new(n, rows=100) for n in range(1, 65)]
    path = record(tmp_path / "run.opprof", [*windows, *(sampled(n, pid=7) for n in range(1, 65))])
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("SELECT stream FROM rollups WHERE level = 2").fetchall() == [(2,)]
    assert spelled_out(load([path]).totals[1]) == spelled_out(merge_all(windows))


def old_recording(name, size):
    path = recordings_folder() / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    os.truncate(path, size)
    return path


def test_a_large_state_folder_is_mentioned_and_left_alone(start_job):
    path = old_recording("20250101-000000-a-1.opprof", 1000)
    assert tidy_recordings() is None
    os.truncate(path, 3 * 2**30)
    job = start_job("crowd.py", 0)
    assert "earlier recordings take 3.00 GiB" in opprofd("attach", job.pid, "-d", 0.2).stderr
    assert path.exists()
    job.finish()


def test_with_a_size_the_oldest_closed_recordings_go(monkeypatch):
    paths = [old_recording(f"2025010{day}-000000-a-1.opprof", 1000) for day in range(1, 6)]
    spared = [paths[0], old_recording(f"{paths[0].name}-wal", 0), old_recording("baseline.opprof", 9000)]
    monkeypatch.setenv("OPPROFD_RECORDINGS_SIZE", "lots")
    assert "is not a size" in tidy_recordings()
    monkeypatch.setenv("OPPROFD_RECORDINGS_SIZE", "3kB")
    assert f"deleted 2 old recording(s), up to {paths[2]}" in tidy_recordings()
    assert set(recordings_folder().iterdir()) == {*spared, *paths[3:]}
    monkeypatch.setenv("OPPROFD_RECORDINGS_SIZE", "1")
    tidy_recordings()
    assert set(recordings_folder().iterdir()) == {*spared, paths[4]}


@pytest.mark.privileged
def test_a_recording_that_nobody_asked_for_leaves_room_on_the_disk(tmp_path):
    with small_disk(tmp_path, "20m") as disk:
        with RecordingWriter(disk / "run.opprof", spares_disk=True) as writer:
            (disk / "checkpoint").write_bytes(bytes(int(19.2 * 2**20)))
            writer.add([sampled(1)])
            assert "are left to the job" in writer.problem
            (disk / "checkpoint").unlink()
            writer.add([sampled(2)])
        assert [window.sequence for _, window in load([writer.path]).windows()] == [2]
