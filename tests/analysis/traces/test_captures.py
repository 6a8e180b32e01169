"""Joining the agent's notes to a trace, and JAX's traces, whole and damaged."""

import array
import contextlib
import gzip
import io
import json

from hypothesis import given
from hypothesis import strategies as st

from opprofd.analysis.traces import EventList, Kind, summarize
from opprofd.analysis.traces.capture import read_capture
from opprofd.analysis.window.stacks import Frame
from opprofd.common.errors import OpprofdError

US = 1000
LOG = [(0, -2), (1, 10), (20, -3), (21, 5), (60, 0), (61, 11), (200, -1)]
PLACES = [("main", "/w/\udcff.py", 1, ""), ("forward", "/w/net.py", 4, "Net")]
PADDLE = {
    "calls": [(29 * US, 41 * US, "linear", [[2, 3], [3, 4], [4]], ["FLOAT32"] * 3)],
    "gradients": [(75 * US, 0)],
    "programs": [[{"name": "pd_op.mul", "shapes": [[2]], "dtypes": [], "values": [1], "callstack": ["?"]}]],
    "runs": [(0, 0, 300 * US)],
}


def notes(framework, log=LOG, **more):
    header = {"framework": framework, "tid": 7, "start_unix_ns": 0, "end_unix_ns": 300 * US, "places": PLACES}
    entries = array.array("q", [number for time, entry in log for number in (time * US, entry)])
    return (
        json.dumps({**header, "steps": [(300 * US, 300 * US)], **more}).encode() + b"\n" + entries.tobytes()
    )


def trace(framework):
    spans = [("mul", 30), ("add", 70), ("sub", 250)]
    rows = [{"ph": "X", "name": name, "pid": 1, "tid": 7, "ts": ts, "dur": 10} for name, ts in spans]
    if framework == "jax":
        device = {"ph": "X", "pid": 2, "ts": 40, "dur": 3}
        rows = [{**row, "args": {"hlo_op": f"{row['name']}.3", "hlo_module": "jit_f"}} for row in rows] + [
            {"ph": "M", "pid": 2, "name": "process_name", "args": {"name": "/device:GPU:1"}},
            {"ph": "M", "pid": 2, "tid": 1, "name": "thread_name", "args": {"name": "Stream #13(Compute)"}},
            {"ph": "M", "pid": 2, "tid": 2, "name": "thread_name", "args": {"name": "XLA Ops"}},
            {**rows[0], "name": "gemm", "ts": 32, "dur": 2, "args": {"correlation_id": "5"}},
            {**device, "tid": 1, "name": "gemm", "args": {"correlation_id": "5"}},
            {**device, "tid": 2, "name": "mul.3"},
        ]
    else:
        more = {"cat": "cpu_op"} if framework == "torch" else {"cat": "Operator", "tid": "7(C++)"}
        rows = [{**row, **more} for row in rows]
    return json.dumps({"schemaVersion": 1, "traceEvents": rows}).encode()


def read(trace_bytes, notes_bytes):
    return read_capture(io.BytesIO(trace_bytes), io.BytesIO(notes_bytes))


def test_each_operator_has_the_lines_that_were_running():
    events = read(trace("torch"), notes("torch"))
    main = "/w/\\udcff.py"
    assert {event.name: (event.stack, event.module) for event in events if event.kind == Kind.OPERATOR} == {
        "mul": ((Frame("main", main, 10), Frame("forward", "/w/net.py", 5)), "Net"),
        "add": ((Frame("main", main, 11),), ""),
        "sub": ((), ""),  # after the log was lost
    }
    assert summarize(events).traced.steps == 1


def test_a_truncated_trace_is_read_as_far_as_it_goes():
    traced = summarize(read(trace("torch")[:-30], notes("torch"))).traced
    assert {row.name for row in traced.operators} == {"mul", "add"}
    assert traced.losses and traced.capture_series[0].partial_reason


def test_jaxs_kernels_count_once_under_their_instruction():
    traced = summarize(read(gzip.compress(trace("jax")), notes("jax"))).traced
    assert {call.operator for call in traced.calls} == {"mul", "add", "sub"}
    assert [(row.name, row.operator, row.gpu.total_ns) for row in traced.kernels] == [("gemm", "mul", 3 * US)]


@given(st.sampled_from(["torch", "paddle", "jax"]), st.data())
def test_damage_gives_events_or_a_cause(framework, data):
    numbers = st.integers(-5, 400) | st.integers(-(2**50), 2**50)
    log = data.draw(st.lists(st.tuples(numbers, numbers), max_size=12))
    files = [bytearray(trace(framework)), bytearray(notes(framework, log, **PADDLE))]
    for _ in range(data.draw(st.integers(0, 3))):
        file = data.draw(st.sampled_from(files))
        file[data.draw(st.integers(0, len(file) - 1))] = data.draw(st.sampled_from(b'09-"[}\xff'))
    with contextlib.suppress(OpprofdError):
        events = read(*files)
        assert len(EventList.decode(events.encode())) == summarize(events).traced.capture_series[0].events
