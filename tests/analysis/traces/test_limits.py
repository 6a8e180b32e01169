"""A valid trace that passes a limit is told which one, and the remedy. It is never called damaged."""

import gzip
import io
import json
import os
import queue
import random
import signal
import subprocess

import pytest

from opprofd.analysis.traces import EventList, event_list, is_trace, read, read_trace
from opprofd.analysis.traces.capture import notes, read_capture
from opprofd.analysis.traces.read import files, jax, scanner
from opprofd.common.errors import LimitError, OpprofdError
from opprofd.daemon.sources.trace import parsing
from tests.support.traces import events_of, op, report_of

LONG = "x" * (scanner.MAX_RECORD_BYTES + 2 * files.CHUNK_BYTES)
DEEP = b"[" * 100_000 + b"]" * 100_000
OPS = [op(f"aten::{name}", 10 * number, 1) for number, name in enumerate("abc", 1)]
JAX_NOTES = json.dumps({"framework": "jax", "tid": 1, "start_unix_ns": 0, "end_unix_ns": 1}).encode()


def text_of(records, before=(), after=(), **style):
    document = {"schemaVersion": 1, **dict(before), "traceEvents": records, **dict(after)}
    return json.dumps(document, **style).encode()


def names(events):
    return [event.name for event in events]


def refusal(load, *arguments):
    with pytest.raises(LimitError) as raised:
        load(*arguments)
    assert "limit" in raised.value.cause and "damaged" not in raised.value.cause and raised.value.remedy
    return raised.value.cause


@pytest.mark.parametrize("sort_keys", [False, True])
def test_too_much_before_the_events(sort_keys, tmp_path):
    (path := tmp_path / "trace.json").write_bytes(text_of(OPS, {"config": LONG}, sort_keys=sort_keys))
    assert is_trace(path)
    assert "4 MiB from its start" in refusal(read_trace, path)


def test_too_much_after_the_events():
    events = events_of(text_of(OPS, after={"config": LONG * 2}))
    assert (len(events), events.header.losses) == (3, {scanner.LONG_ENDING: 1})


@pytest.mark.parametrize("at", [0, 1, 3])
@pytest.mark.parametrize("large", [LONG, [{"name": "y" * 999}] * (len(LONG) // 999)], ids=["string", "list"])
def test_an_event_that_is_too_large_costs_only_itself(at, large):
    events = events_of(text_of([*OPS[:at], op("aten::large", 5, 1, more=large), *OPS[at:]]))
    assert names(events) == ["aten::a", "aten::b", "aten::c"]
    assert not events.header.partial_reason
    losses = report_of(events).tracing.losses
    assert losses == {"events over the limit of 4 MiB each (shorten their names and arguments)": 1}


@pytest.mark.parametrize("seed", range(40))
def test_only_the_large_events_of_any_valid_trace_are_lost(seed, monkeypatch):
    chance = random.Random(seed)
    monkeypatch.setattr(scanner, "MAX_RECORD_BYTES", 5000)
    monkeypatch.setattr(files, "CHUNK_BYTES", chance.randrange(50, 900))
    extras = {
        "plain": lambda: 1,
        "list": lambda: [{"name": "a"}] * chance.randrange(150),
        "large": lambda: "".join(chance.choices('\\"{}[],', k=7000)),
    }
    kinds = [*chance.choices(list(extras), (1, 3, 1), k=30), "plain"]
    chance.shuffle(kinds)
    records = [op(kind, 10 * at, 1, more=extras[kind]()) for at, kind in enumerate(kinds)]
    events = events_of(text_of(records, sort_keys=seed % 2 == 0))
    assert names(events) == [kind for kind in kinds if kind != "large"]
    assert events.header.losses == ({scanner.TOO_LARGE: kinds.count("large")} if "large" in kinds else {})


def test_an_event_that_is_nested_too_deeply_costs_only_itself():
    for at in range(4):
        records = [*OPS[:at], op("aten::deep", 5, 1, more="DEEP"), *OPS[at:]]
        events = events_of(text_of(records).replace(b'"DEEP"', DEEP))
        assert (len(events), events.header.losses) == (3, {scanner.TOO_DEEP: 1})
        assert not events.header.partial_reason


def test_a_trace_of_nothing_but_such_events():
    assert "4 MiB" in refusal(events_of, text_of([op("aten::large", 5, 1, more=LONG)]))
    deep = text_of([op("aten::deep", 5, 1, more="DEEP")]).replace(b'"DEEP"', DEEP)
    assert "recursion" in refusal(events_of, deep)


def test_too_many_records_before_the_first_event(monkeypatch):
    monkeypatch.setattr(read, "_FOREIGN_AFTER_RECORDS", 1000)
    flows = [{"ph": "s", "cat": "ac2g", "id": number} for number in range(10_000)]
    assert "1,000 records" in refusal(events_of, text_of(flows + OPS))


def test_a_long_list_of_other_objects_is_still_foreign():
    with pytest.raises(OpprofdError, match="not a PyTorch or Paddle trace"):
        events_of(json.dumps([{"name": "y" * 999}] * 5000).encode())


def test_the_size_of_a_file(tmp_path):
    assert "more than 2 events" in refusal(read_trace, io.BytesIO(text_of(OPS)), 2)
    with open(tmp_path / "huge.json", "wb") as file:
        file.write(text_of(OPS))
        file.truncate(files.MAX_TEXT_BYTES + 1)
    assert is_trace(tmp_path / "huge.json")  # so that the user hears of the limit
    assert "more than 8 GiB" in refusal(read_trace, tmp_path / "huge.json")
    bomb = io.BytesIO(gzip.compress(b'{"traceEvents": [') + gzip.compress(b"0" * 2**22) * 2000)
    assert "expands to more than 200 times" in refusal(read_trace, bomb)
    assert bomb.tell() < 2**20


def test_the_agents_captures(monkeypatch):
    def capture(trace):
        return read_capture(io.BytesIO(trace), io.BytesIO(JAX_NOTES))

    assert "recursion" in refusal(capture, text_of(["DEEP"]).replace(b'"DEEP"', DEEP))
    monkeypatch.setattr(jax, "MAX_TEXT_BYTES", 2**20)
    assert "GiB of JSON" in refusal(capture, gzip.compress(text_of([], {"config": LONG})))
    monkeypatch.setattr(notes, "MAX_NOTES_BYTES", 10)
    assert "the notes" in refusal(capture, text_of([]))


def test_a_capture_too_large_to_parse(tmp_path):
    with open(tmp_path / "trace", "wb") as file:
        file.truncate(parsing.MAX_FILE_BYTES)
        descriptors = [os.dup(file.fileno()) for _ in range(2)]
    assert "2 GiB" in refusal(parsing.Parser().submit, descriptors, pytest.fail)


@pytest.mark.parametrize(("number", "limit"), [(signal.SIGALRM, "300 s"), (signal.SIGKILL, "8 GiB")])
def test_a_parser_that_is_ended_at_a_limit(number, limit, tmp_path, monkeypatch):
    class Ended(subprocess.Popen):
        def communicate(self):
            self.send_signal(number)
            return super().communicate()

    monkeypatch.setattr(subprocess, "Popen", Ended)
    results = queue.Queue()
    with open(tmp_path / "trace", "wb") as file:
        parsing.Parser().submit([os.dup(file.fileno()) for _ in range(2)], results.put)
    parsed = results.get(timeout=60)
    assert f"limit of {limit}" in parsed.cause and parsed.remedy


def test_stored_events_that_would_take_too_much_memory(monkeypatch):
    events = events_of(text_of([op("aten::a", number, 1) for number in range(1000)]))
    for limit in (events.rows.nbytes - 1, 100):
        monkeypatch.setattr(event_list, "MAX_DECODED_BYTES", limit)
        assert "the stored events" in refusal(EventList.decode, events.encode())
