"""Trace files as they arrive: in any layout, damaged, foreign or too large. And events as they are stored."""

import gzip
import io
import json
import os
import re
import struct
import zlib
from pathlib import Path

import msgspec
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from opprofd.analysis.exports.chrome import write_capture
from opprofd.analysis.traces import EventList, is_trace, read_trace
from opprofd.analysis.traces.read import files
from opprofd.common.errors import OpprofdError
from tests.support.traces import (
    AWKWARD_NAMES,
    events_of,
    kineto_text,
    op,
    report_of,
    span,
    traced_operators,
    traced_tables,
    training_step,
)

TEXT = kineto_text(training_step())
DOCUMENT = json.loads(TEXT)
DATA = Path(__file__).parents[2] / "fixtures" / "traces"
PADDLE_TEXT = gzip.decompress((DATA / "paddle_dynamic.json.gz").read_bytes())
LAYOUTS = {
    "one line": json.dumps(DOCUMENT, separators=(",", ":")).encode(),
    "sorted keys": json.dumps(DOCUMENT, sort_keys=True).encode(),
    "header last": json.dumps(dict(reversed(DOCUMENT.items()))).encode(),
    "objects after the events": json.dumps(
        DOCUMENT | {"more": [{"name": n} for n in "abcdef" * 20]}
    ).encode(),
    "numbers with points": re.sub(rb"(?<= )(\d{1,5})(?=,?\n)", rb"\1.0", TEXT),
    "gzip": gzip.compress(TEXT),
    "two gzip members": gzip.compress(TEXT[:999]) + gzip.compress(TEXT[999:]),
    "BOM and CRLF": b"\xef\xbb\xbf" + TEXT.replace(b"\n", b"\r\n"),
    "UTF-16": TEXT.decode().encode("utf-16"),
    "comma after the last event": TEXT.replace(b"}\n ],", b"},\n ],"),
    "quote in the trace's name": TEXT.replace(b'"traceName": "t"', b'"traceName": "a"b"'),
}


@pytest.mark.parametrize("chunk_bytes", [97, 1500, files.CHUNK_BYTES])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_and_chunk_size_change_nothing(layout, chunk_bytes, monkeypatch):
    expected = events_of(TEXT)
    assert LAYOUTS[layout] != TEXT
    monkeypatch.setattr(files, "CHUNK_BYTES", chunk_bytes)
    events = events_of(LAYOUTS[layout])
    assert (list(events), events.header) == (list(expected), expected.header)


def test_arguments_of_the_users_own_do_no_harm():
    odd = op("aten::odd", 5, 1, device="cuda:0", layers=[{"name": "a"}, {"name": "b"}], Input_Dims=[[3]])
    events = events_of(kineto_text([op("aten::a", 1, 1), odd, op("aten::b", 9, 1)]))
    assert [(event.name, event.shapes) for event in events][1:] == [("aten::odd", "[[3]]"), ("aten::b", "")]
    assert not events.header.losses


@pytest.mark.parametrize(
    ("written", "read"),
    [(b'say "hi"', 'say "hi"'), (b'a", "b', 'a", "b'), (b"\xff\xfex", "��x"), (b"a\n\x01\\q", "a\n\x01\\q")],
)
def test_a_label_that_was_not_escaped_is_mended(written, read):
    events = events_of(TEXT.replace(b'"aten::stack"', b'"%s"' % written))
    assert len(events) == len(events_of(TEXT))
    assert traced_operators(report_of(events))[read].calls == 1
    assert events.header.losses == {"events mended": 1}


@pytest.mark.parametrize("value", [b"inf", b"-nan", b""])
def test_a_value_that_is_not_json_is_mended(value):
    events = events_of(TEXT.replace(b'"bytes": 512', b'"bytes": 512, "memory bandwidth (GB/s)": ' + value))
    assert list(events) == list(events_of(TEXT))


def test_an_unreadable_event_costs_only_itself():
    events = events_of(TEXT.replace(b'"ts": 1020,', b'"ts": \x00\x00'))
    assert list(events) == [event for event in events_of(TEXT) if event.name != "aten::stack"]
    assert report_of(events).tracing.losses["unreadable events"] == 1


def test_a_second_trace_in_the_file_is_counted_as_unread():
    events = events_of(TEXT + TEXT)
    assert (len(events), events.header.losses) == (
        len(events_of(TEXT)),
        {"unreadable events": len(training_step())},
    )


@given(st.integers(TEXT.index(b"train.py"), TEXT.index(b"pt_autograd")))
@example(TEXT.rindex(b'"ph"', 0, 3000) + 4)
def test_a_truncated_trace_gives_every_whole_event(length):
    events, whole = events_of(TEXT[:length]), events_of(TEXT)
    ended = TEXT[: TEXT.rindex(b"\n  }", 0, length) + 4]
    assert len(events) == ended.count(b'"ph"') - ended.count(b"gpu_user_annotation")
    assert [(e.name, e.start_unix_ns) for e in events] == [(e.name, e.start_unix_ns) for e in whole][
        : len(events)
    ]
    assert events.header.losses["truncated traces"] == 1
    assert events.header.partial_reason


def test_a_truncated_gzip_file_gives_what_it_holds():
    packed = gzip.compress(kineto_text([op("aten::mm", n * 7919, 1) for n in range(2000)]))
    events = events_of(packed[: len(packed) // 2])
    assert 800 < len(events) < 1200
    assert events.header.losses["truncated traces"] == 1


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"loss 0.3\n",
        b"\x80\x04pickle",
        b'{"targets": ["CPU"]}',
        b"[1, 2]",
        b'[{"a": 1}]',
        json.dumps({"traceEvents": [span("v8", "Compile", 1, 2)]}).encode(),
        gzip.compress(b"text", mtime=0),
    ],
)
def test_a_foreign_file_is_named_as_such(content, tmp_path):
    (path := tmp_path / "file.json").write_bytes(content)
    with pytest.raises(OpprofdError, match=r"file\.json is not a PyTorch or Paddle trace"):
        read_trace(path)


def test_what_is_not_a_file_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "trace").write_bytes(gzip.compress(TEXT))
    assert is_trace(tmp_path / "trace")
    for name, cause in (
        ("pipe", "not a regular file"),
        (".", "not a regular file"),
        ("gone", "does not exist"),
    ):
        assert not is_trace(tmp_path / name)
        with pytest.raises(OpprofdError, match=cause):
            read_trace(tmp_path / name)


def _used_without_a_crash(load, data):
    try:
        events = load(data)
    except OpprofdError as error:
        assert error.cause and error.remedy
        return
    assert json.loads(report_of(EventList.decode(events.encode())).to_json())["tracing"]["windows"] == 1
    write_capture(events, timeline := io.BytesIO())
    assert json.loads(timeline.getvalue())["traceEvents"]


def _spliced(data, edits):
    for at, removed, inserted in edits:
        at %= len(data) + 1
        data = data[:at] + inserted + data[at + removed :]
    return data


_PIECES = st.binary(max_size=3) | st.sampled_from([b'"', b"]", b"},{", b"[" * 2000, b"9" * 30, b"e999", b"-"])
_EDITS = st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 4), _PIECES), min_size=1, max_size=6)
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.just("\ud800"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=150)
@given(st.sampled_from([TEXT, PADDLE_TEXT[:9000], gzip.compress(TEXT, mtime=0)]), _EDITS)
def test_damaged_bytes_never_crash(text, edits):
    _used_without_a_crash(events_of, _spliced(text, edits))


@settings(max_examples=150)
@given(st.data())
def test_wrong_values_never_crash(data):
    document = json.loads(TEXT)
    for _ in range(4):
        record = data.draw(st.sampled_from(document["traceEvents"]))
        holder = data.draw(st.sampled_from([record, record["args"], document["distributedInfo"]]))
        if isinstance(holder, dict) and holder:
            holder[data.draw(st.sampled_from(sorted(holder)))] = data.draw(_VALUES)
    document[data.draw(st.sampled_from(["host_name", "baseTimeNanoseconds"]))] = data.draw(_VALUES)
    _used_without_a_crash(events_of, json.dumps(document).encode())


def test_stored_events_come_back_as_they_were():
    events = events_of(kineto_text(training_step() + [op(name, 5, 1) for name in AWKWARD_NAMES]))
    stored = EventList.decode(events.encode())
    assert (list(stored), stored.header) == (list(events), events.header)


def test_events_stored_by_version_1_still_open():
    stored = EventList.decode((DATA / "events_v1.bin").read_bytes())
    assert traced_tables(report_of(stored)) == traced_tables(report_of(events_of(TEXT)))


def _stored(packed, version=1, size=None):
    return struct.pack("<4sHQ", b"OPEV", version, size or len(packed)) + zlib.compress(packed)


PACKED = zlib.decompress(events_of(TEXT).encode()[14:])


def test_stored_events_are_checked():
    document = msgspec.msgpack.decode(PACKED)
    for data, cause in (
        (_stored(PACKED, version=2), "version 2"),
        (_stored(PACKED, size=2**40), "more than 2 GiB"),
        (_stored(PACKED + bytes(10**6), size=len(PACKED)), "size is wrong"),
        (_stored(PACKED)[:-9], "damaged"),
        (_stored(msgspec.msgpack.encode(document | {"strings": [""]})), "column name is out of range"),
        (_stored(msgspec.msgpack.encode(document | {"count": 10**12})), "count is wrong"),
        (_stored(msgspec.msgpack.encode(document | {"frames": []})), "frame that is not there"),
    ):
        with pytest.raises(OpprofdError, match=cause):
            EventList.decode(data)


@settings(max_examples=200)
@given(st.lists(st.tuples(st.integers(0, 10**6), st.just(1), st.binary(min_size=1, max_size=1)), max_size=3))
def test_damaged_stored_events_never_crash(edits):
    _used_without_a_crash(EventList.decode, _stored(_spliced(PACKED, edits)))
