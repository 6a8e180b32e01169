"""The reader of the Chrome traces that JAX's profiler writes. Operators are the instructions of XLA's HLO."""

import re
from typing import Annotated, BinaryIO

import msgspec

from opprofd.analysis.traces.event_list import EventList
from opprofd.analysis.traces.events import ABSENT, Event, Header, Kind, Thread
from opprofd.analysis.traces.read.files import Text
from opprofd.analysis.traces.read.scanner import TOO_DEEP, UNREADABLE
from opprofd.common.errors import LimitError, OpprofdError
from opprofd.common.text import storable

MAX_TEXT_BYTES = 512 * 2**20
_MOST_EXPORTED = 1_000_000
"""JAX leaves out the events beyond this many."""

_Microseconds = Annotated[float, msgspec.Meta(ge=0, lt=1e13)]
_Id = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
_DEVICE = re.compile(r"/device:GPU:([0-9]{1,4})")
_INSTANCE = re.compile(r"(\.(\d+|clone))+\Z")
_COLLECTIVE = re.compile(r"(all-(reduce|gather|to-all)|reduce-scatter|collective-permute)")
_LAUNCH = re.compile(r"cu(da)?[A-Z]")
# The runtime's own spans, which nothing but their names tells from the user's.
_RUNTIME = re.compile(
    r".*::|\$|end: |ParseArguments|Handle input|Wait for |AllocateOutput|Pjit|PjRt|XLA|Xla|DevicePut|ExecuteRe"
    r"|shard_arg|batched_device_put|np\.asarray|backend_compile|Transpose|Await|D2H|H2D|ToLiteral"
)


class _Args(msgspec.Struct, frozen=True):
    name: str = ""
    hlo_op: str = ""
    hlo_module: str = ""
    correlation_id: str = ""


class _Record(msgspec.Struct):
    ph: str = ""
    name: str = ""
    pid: _Id = 0
    tid: _Id = 0
    ts: _Microseconds = 0
    dur: _Microseconds = 0
    args: _Args = _Args()


class _Trace(msgspec.Struct):
    records: list[msgspec.Raw] = msgspec.field(name="traceEvents")


def read_jax(file: BinaryIO, origin_unix_ns: int) -> EventList:
    """The trace's clock starts with its session, which was at `origin_unix_ns`."""
    events = EventList(Header("jax"))
    records = _records(file, events)
    processes = {record.pid: record.args.name for record in records if record.name == "process_name"}
    names = {(record.pid, record.tid): record.args.name for record in records if record.name == "thread_name"}
    spans = []
    for record in records:
        name = names.get((record.pid, record.tid), "")
        device = _DEVICE.search(processes.get(record.pid, ""))
        # A device's other lines repeat its streams' work, grouped by operator, module and scope.
        if record.ph == "X" and not record.name.startswith("end: ") and (not device or "Stream" in name):
            thread = Thread(
                record.tid, storable(name.partition("/")[0]), int(device[1]) if device else ABSENT
            )
            spans.append(_event(record, thread, origin_unix_ns))
    events.extend(spans)
    return events


def _records(file: BinaryIO, events: EventList) -> list[_Record]:
    text = b"".join(Text(file, "JAX's trace", MAX_TEXT_BYTES))
    try:
        raw = msgspec.json.decode(text.decode(errors="replace"), type=_Trace).records
    except RecursionError:
        raise LimitError(f"JAX's trace holds {TOO_DEEP}", "trace it again") from None
    except msgspec.DecodeError:
        raise OpprofdError("JAX's trace is damaged") from None
    if len(raw) >= _MOST_EXPORTED:
        events.header.partial_reason = (
            "JAX exports no more than its limit of a million events: trace fewer steps"
        )
    decode, records = msgspec.json.Decoder(_Record).decode, []
    for item in raw:
        try:
            records.append(decode(item))
        except (msgspec.DecodeError, RecursionError):
            events.lose(UNREADABLE)
    return records


def _event(record: _Record, thread: Thread, origin_unix_ns: int) -> Event:
    name, args = record.name, record.args
    event = Event(
        Kind.RANGE, name, thread, origin_unix_ns + round(record.ts * 1000), round(record.dur * 1000)
    )
    if re.fullmatch(r"[0-9]{1,18}", args.correlation_id):
        event.link = int(args.correlation_id)
    if thread.device != ABSENT:
        event.kind = {"Memcpy": Kind.MEMCPY, "Memset": Kind.MEMSET}.get(name[:6], Kind.KERNEL)
    elif event.link != ABSENT or (_LAUNCH.match(name) and not args.hlo_op):
        event.kind = Kind.LAUNCH
    elif args.hlo_op:
        event.kind = Kind.COLLECTIVE if _COLLECTIVE.match(args.hlo_op) else Kind.OPERATOR
        event.name, event.module = _INSTANCE.sub("", args.hlo_op[:1024]), args.hlo_module
    elif _RUNTIME.match(name):
        event.kind = Kind.INTERNAL
    return event
