"""Killed writers, full disks, read-only media and bad files."""

import contextlib
import gzip
import os
import random
import resource
import shutil
import sqlite3
import subprocess
import sys
import time
import zlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opprofd.analysis.loading import load
from opprofd.analysis.recording import NodeHistory, RecordingWriter, schema
from opprofd.analysis.views import VIEWS, table
from opprofd.analysis.window import Draft
from opprofd.analysis.window.merge import merge
from opprofd.analysis.window.stacks import Frame
from opprofd.common.errors import OpprofdError
from tests.support.cli import opprofd, opprofd_json
from tests.support.disks import small_disk
from tests.support.jobs import JOBS
from tests.support.made_windows import blank, record, sampled, spelled_out


def sequences(path):
    return [window.sequence for _, window in load([path]).windows()]


def kill_a_writer(path, windows, delay_s=0):
    """Returns how many windows it had added."""
    command = [sys.executable, JOBS / "recording_writer.py", path]
    environment = {**os.environ, "PYTHONPATH": str(JOBS.parent.parent)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as writer:
        said = [writer.stdout.readline() for _ in range(windows)]
        time.sleep(delay_s)
        writer.kill()
        return int([*said, *writer.stdout][-1])


@pytest.mark.parametrize("windows", [1, 6, 7, 62, 63, 300])
def test_a_kill_at_any_moment_loses_only_the_window_being_written(tmp_path, windows):
    path = tmp_path / "run.opprof"
    added = kill_a_writer(path, windows, random.Random(windows).uniform(0, 0.004))
    found = sequences(path)
    assert found in (list(range(1, added + 1)), list(range(1, added + 2)))
    assert spelled_out(load([path]).totals[0]) == spelled_out(merge(map(sampled, found))[0])


@contextlib.contextmanager
def file_size_limit(limit_bytes):
    """A full disk for anybody. Python ignores SIGXFSZ, so writes just fail."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextlib.contextmanager
def filled(folder):
    with contextlib.suppress(OSError), open(folder / "filler", "wb", buffering=0) as filler:
        while filler.write(bytes(4096)):
            pass
    yield
    (folder / "filler").unlink()


def with_new_stack(sequence):
    draft = blank(sequence)
    stack = draft.stacks.index((Frame(f"f{sequence % 50}", "/w/train.py", 1),))
    draft.window.python.stacks.add(
        thread=random.Random(sequence).randbytes(500).hex(), stack=stack, wall_ns=1
    )
    return draft.window


def check_the_gap_is_counted(path, full_disk, full_at_start):
    windows = [with_new_stack(sequence) for sequence in range(1, 401)]
    with contextlib.ExitStack() as while_full:
        if full_at_start:
            while_full.enter_context(full_disk)
        writer = RecordingWriter(path)
        writer.add(windows[:5])
        if not full_at_start:
            while_full.enter_context(full_disk)
        for window in windows[5:330]:
            writer.add([window])
        writer.add_events("capture", os.urandom(500_000))
        problem = writer.problem
    assert "profiling goes on" in problem and str(path) in problem
    writer.add(windows[330:])
    writer.close()

    profile = load([path])
    kept = [window for _, window in profile.windows()]
    assert kept == [windows[window.sequence - 1] for window in kept] and kept[-70:] == windows[330:]
    assert spelled_out(profile.totals[0]) == spelled_out(merge(kept)[0])
    for said in (writer.problem, *profile.notes):
        assert f"{400 - len(kept)} window(s) and the events of 1 traced window(s) lost" in said
    assert profile.notes and [file.name for file in path.parent.iterdir()] == [path.name]


@pytest.mark.parametrize("limit_bytes", [1000, 150_000])
def test_writing_resumes_after_a_file_size_limit(tmp_path, limit_bytes):
    check_the_gap_is_counted(tmp_path / "run.opprof", file_size_limit(limit_bytes), limit_bytes == 1000)


@pytest.mark.privileged
@pytest.mark.parametrize("full_at_start", [False, True])
def test_writing_resumes_after_a_full_disk(tmp_path, full_at_start):
    with small_disk(tmp_path, "8m") as disk:
        check_the_gap_is_counted(disk / "run.opprof", filled(disk), full_at_start)


def test_node_history_says_that_it_cannot_write_and_resumes(tmp_path):
    with contextlib.closing(NodeHistory(tmp_path, 10**8, 10**18)) as history:
        with file_size_limit(1000):
            history.add([sampled(1), sampled(2)])
            problem = history.problem
        history.add([sampled(3)])
        assert "cannot keep history" in problem and (history.problem, history.lost_windows) == (None, 2)
        assert list(history.windows("a1")) == [sampled(3)]


@pytest.mark.privileged
def test_recordings_open_on_read_only_media(tmp_path):
    with small_disk(tmp_path, "64m") as disk:
        record(disk / "closed.opprof", [sampled(1), sampled(2)])
        added = {name: kill_a_writer(disk / f"{name}.opprof", 20) for name in ("killed", "no_index")}
        (disk / "no_index.opprof-shm").unlink()
        subprocess.run(["mount", "-o", "remount,ro", disk], check=True)
        assert sequences(disk / "closed.opprof") == [1, 2]
        assert all(len(sequences(disk / f"{name}.opprof")) >= count for name, count in added.items())


def test_a_copy_without_its_log_opens_and_is_left_as_it_is(tmp_path):
    (tmp_path / "copy").mkdir()
    with RecordingWriter(tmp_path / "run.opprof") as writer:
        writer.add([sampled(1)])
        copy = Path(shutil.copy(writer.path, tmp_path / "copy"))
    before = copy.read_bytes()
    assert sequences(copy) == [1]
    assert list(copy.parent.iterdir()) == [copy] and copy.read_bytes() == before


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    with RecordingWriter(tmp_path_factory.mktemp("good") / "run.opprof", is_latest=False) as writer:
        writer.add([sampled(sequence) for sequence in range(1, 20)])
    return writer.path.read_bytes()


def altered(statement, *values):
    def alter(path):
        with contextlib.closing(sqlite3.connect(path)) as database, database:
            for part in statement.split(";"):
                database.execute(part, values)

    return alter


def with_stack_index(index):
    draft = Draft(sampled(1))
    draft.window.ClearField("stack_table")
    draft.window.python.stacks[0].stack = index
    return zlib.compress(draft.window.SerializeToString())


ENDLESS_VIEW = """DROP TABLE streams; CREATE VIEW streams AS WITH RECURSIVE n(id) AS
    (SELECT 1 UNION ALL SELECT id + 1 FROM n) SELECT id, '' host, 1 pid, 1 start_ticks, '' attachment_id FROM n"""
BAD_FILES = {
    "missing": (Path.unlink, "does not exist"),
    "empty": (lambda path: os.truncate(path, 0), "is empty"),
    "cut in the header": (lambda path: os.truncate(path, 40), "is truncated"),
    "cut in half": (lambda path: os.truncate(path, path.stat().st_size // 2), "is truncated"),
    "cut by a byte": (lambda path: os.truncate(path, path.stat().st_size - 1), "is truncated"),
    "text": (lambda path: path.write_text("hello\n"), "neither a recording nor a trace"),
    "gzip": (lambda path: path.write_bytes(gzip.compress(bytes(10**7))), "neither a recording nor a trace"),
    "fifo": (lambda path: (path.unlink(), os.mkfifo(path)), "not a regular file"),
    "foreign": (altered("PRAGMA application_id = 0"), "not an opprofd recording"),
    "newer": (altered(f"PRAGMA user_version = {schema.VERSION + 1}"), "from a newer opprofd"),
    "oversized": (lambda path: os.truncate(path, schema.MAX_FILE_BYTES + 1), "over the limit of 64"),
    "no windows": (altered("DELETE FROM windows"), "holds no windows"),
    "endless view": (altered(ENDLESS_VIEW), "missing or altered"),
    "wrong type": (altered("UPDATE windows SET end_unix_ns = 1.5"), "damaged"),
    "lost stacks": (altered("DELETE FROM stacks"), "damaged"),
    "wild index": (altered("UPDATE windows SET data = ?", with_stack_index(99)), "damaged"),
    "bomb": (
        lambda path: altered("UPDATE windows SET data = ?", zlib.compress(bytes(80 * 2**20), 1))(path),
        "limit of 64 MiB",
    ),
}


@pytest.mark.parametrize("fault", BAD_FILES)
def test_a_bad_file_is_named_with_its_fault(tmp_path, good, fault):
    spoil, cause = BAD_FILES[fault]
    path = tmp_path / "bad.opprof"
    path.write_bytes(good)
    spoil(path)
    with pytest.raises(OpprofdError, match=cause) as raised:
        assert not load([path]).report
    assert str(path) in raised.value.cause and raised.value.remedy


def test_the_commands_exit_with_1_on_a_bad_file(tmp_path, good):
    path = tmp_path / "cut.opprof"
    path.write_bytes(good[:9000])
    for command in (["report", path], ["diff", path, path]):
        result = opprofd(*command, "--json", code=1)
        assert "truncated" in result.stderr and not result.stdout


def test_tables_and_columns_from_a_later_release_are_ignored(tmp_path, good):
    path = tmp_path / "later.opprof"
    path.write_bytes(good)
    altered("CREATE TABLE later (x); ALTER TABLE windows ADD COLUMN later")(path)
    assert opprofd_json("report", path)["duration_ms"] == 38_000


@given(st.integers(0, 2**32))
def test_damage_anywhere_gives_a_report_or_an_error(tmp_path_factory, good, seed):
    chance, data = random.Random(seed), bytearray(good)
    used = [offset for offset, byte in enumerate(good) if byte]
    for offset in chance.sample(used, chance.choice([1, 3, 20])):
        data[offset] = chance.randrange(256)
    path = tmp_path_factory.getbasetemp() / "damaged.opprof"
    path.write_bytes(data)
    try:
        profile = load([path])
        assert all(table(profile.report, view) for view in VIEWS)
        assert all(window.sequence for _, window in profile.windows())
    except OpprofdError as error:
        assert str(path) in error.cause
