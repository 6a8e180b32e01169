"""Recordings: the file's bytes, its tables' cells, and the windows behind their checksums."""

import contextlib
import json
import random
import sqlite3
import zlib
from pathlib import Path

from google.protobuf.message import DecodeError

from opprofd.analysis.recording.schema import TABLES
from opprofd.analysis.traces import summarize
from opprofd.analysis.window import add_reading
from opprofd.analysis.window.merge import is_repeated
from opprofd.protos.v1.common_pb2 import Gauge
from opprofd.protos.v1.window_pb2 import Window
from tests.fuzz.mutating import SEPARATOR, mutate_bytes, mutate_message, mutate_tree
from tests.fuzz.targets.base import Target, saved
from tests.fuzz.targets.showing import show
from tests.support.traces import events_of, kineto_text, training_step

FIXTURE = Path(__file__).parents[2] / "fixtures" / "format1.opprof"
_ROWS = 3


@contextlib.contextmanager
def altered(folder):
    """A copy of the real recording, to change by SQL."""
    path = saved(FIXTURE.read_bytes(), folder / "r.opprof")
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("PRAGMA synchronous = OFF")
        yield database


def mutate_cells(data, rng):
    """An input is a list of changes: a table, a row, a column and the value."""
    changes = json.loads(data)
    value = mutate_tree(rng.choice((1, 8, 1_798_000_000 * 10**9, "text")), rng)
    changes.append([rng.choice(TABLES), rng.randrange(12), rng.randrange(8), value])
    return json.dumps(changes[-4:]).encode()


def read_cells(data, folder):
    with altered(folder) as database:
        for table, row, column, value in json.loads(data):
            names = [name for _, name, *_ in database.execute(f"PRAGMA table_info({table})")]
            chosen = f"SELECT rowid FROM {table} LIMIT 1 OFFSET ? % max(1, (SELECT count(*) FROM {table}))"
            with contextlib.suppress(sqlite3.Error, OverflowError, UnicodeError):  # it cannot be stored
                query = f"UPDATE {table} SET {names[column % len(names)]} = ? WHERE rowid = ({chosen})"
                database.execute(query, (value, row))
    show(folder / "r.opprof", folder)


def window_seeds(folder):
    with altered(folder) as database:
        rows = database.execute("SELECT data FROM windows ORDER BY position").fetchall()
    windows = [_thinned(Window.FromString(zlib.decompress(data))) for (data,) in rows]
    on_cpu = SEPARATOR.join(window.SerializeToString() for window in windows)
    traced = summarize(events_of(kineto_text(training_step()))).traced
    for row in (*traced.calls, *traced.kernels):
        row.stack = 0
    windows[-1].traced.CopyFrom(traced)
    for window in windows:
        gpu = window.gpus.add(uuid="GPU-0")
        for field in gpu.DESCRIPTOR.fields:
            if field.message_type is Gauge.DESCRIPTOR:
                add_reading(getattr(gpu, field.name), 0.3, window.duration_ns, window.start_unix_ns)
    return [on_cpu, SEPARATOR.join(window.SerializeToString() for window in windows)]


def _thinned(message):
    """A few rows of each table do as well as all, and are read sooner."""
    for field, value in message.ListFields():
        if field.message_type and not is_repeated(field):
            _thinned(value)
        elif field.message_type and field.name not in ("sources", "labels", "step_series"):
            del value[_ROWS:]
    return message


def mutate_windows(data, rng):
    """Findings ask what lasts, so a change is often made to all windows from some point on."""
    parts, seed = data.split(SEPARATOR), rng.random()
    first = rng.choice((0, rng.randrange(len(parts))))
    for index in range(first, rng.choice((first + 1, len(parts)))):
        with contextlib.suppress(DecodeError):
            window, same = Window.FromString(parts[index]), random.Random(seed)
            for _ in range(same.choice((1, 4, 12))):
                mutate_message(window, same)
            parts[index] = window.SerializeToString()
    return SEPARATOR.join(parts)


def with_windows(parts, folder):
    with altered(folder) as database:
        database.execute("DELETE FROM rollups")
        rows = [(zlib.compress(part, 1), position) for position, part in enumerate(parts)]
        database.executemany("UPDATE windows SET data = ? WHERE position = ?", rows)
    return folder / "r.opprof"


TARGETS = {
    "recording": Target(
        lambda _: [FIXTURE.read_bytes()],
        mutate_bytes,
        lambda data, folder: show(saved(data, folder / "r.opprof"), folder),
    ),
    "recording_cells": Target(lambda _: [b"[]"], mutate_cells, read_cells),
    "recording_windows": Target(
        window_seeds,
        mutate_windows,
        lambda data, folder: show(with_windows(data.split(SEPARATOR), folder), folder),
    ),
}
