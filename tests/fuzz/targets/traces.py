"""Trace files, what the agent saves of a window, and a window's events as recordings store them."""

import gzip
import io
import json
import struct
import zlib
from pathlib import Path

import msgspec

from opprofd.analysis.exports.chrome import write_capture
from opprofd.analysis.traces import EventList, read_trace, summarize
from opprofd.analysis.traces.capture import read_capture
from tests.analysis.traces import test_captures as captures
from tests.fuzz.mutating import SEPARATOR, in_parts, mutate_bytes, mutate_json, mutate_tree
from tests.fuzz.targets.base import Target, saved
from tests.fuzz.targets.showing import show
from tests.support.traces import kineto_text, training_step

_DATA = Path(__file__).parents[2] / "fixtures" / "traces"
_PADDLE_RECORDS = 60


def _paddle(name):
    """A real trace, thinned."""
    trace = json.loads(gzip.decompress((_DATA / f"paddle_{name}.json.gz").read_bytes()))
    records = trace["traceEvents"]
    return json.dumps(trace | {"traceEvents": records[:: len(records) // _PADDLE_RECORDS]}).encode()


def trace_seeds(_):
    kineto, timeline = kineto_text(training_step()), io.BytesIO()
    write_capture(read_trace(io.BytesIO(kineto)), timeline)
    return [
        kineto,
        gzip.compress(kineto, mtime=0),
        timeline.getvalue(),
        _paddle("dynamic"),
        _paddle("static"),
    ]


def capture_seeds(_):
    pairs = [
        (captures.trace(framework), captures.notes(framework, **captures.PADDLE))
        for framework in ("torch", "paddle", "jax")
    ]
    pairs += [(_paddle("static"), pairs[1][1])]
    return [SEPARATOR.join([trace, *notes.split(b"\n", 1)]) for trace, notes in pairs]


def read_captured(data, _):
    trace, *notes = data.split(SEPARATOR)
    events = read_capture(io.BytesIO(trace), io.BytesIO(b"\n".join(notes)))
    summarize(events).SerializeToString()
    stored = events.encode()
    try:
        EventList.decode(stored)
    except Exception as error:
        raise AssertionError("what was stored cannot be read back") from error


_PREFIX = struct.Struct("<4sHQ")


def event_seeds(folder):
    """Inflated, or the checksum would stop nearly every change."""
    stored = [read_trace(io.BytesIO(seed)).encode() for seed in trace_seeds(folder)]
    return [zlib.decompress(data[_PREFIX.size :]) for data in stored]


def mutate_events(data, rng):
    try:
        if rng.random() < 0.9:
            return msgspec.msgpack.encode(mutate_tree(msgspec.msgpack.decode(data), rng))
    except (msgspec.MsgspecError, ValueError, TypeError, OverflowError, RecursionError):
        pass
    return mutate_bytes(data, rng)


def read_events(data, _):
    events = EventList.decode(_PREFIX.pack(b"OPEV", 1, len(data)) + zlib.compress(data, 1))
    summarize(events)
    write_capture(events, io.BytesIO())


TARGETS = {
    "trace": Target(
        trace_seeds, mutate_json, lambda data, folder: show(saved(data, folder / "t.json"), folder)
    ),
    "capture": Target(capture_seeds, in_parts(mutate_json, mutate_json, mutate_bytes), read_captured),
    "events": Target(event_seeds, mutate_events, read_events),
}
