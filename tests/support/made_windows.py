"""Made-up windows, for the tests of what stores, adds and compares them."""

import json
import random

import msgspec
from hypothesis import strategies as st

from opprofd.analysis.recording import RecordingWriter
from opprofd.analysis.report import build_report
from opprofd.analysis.window import Draft, add_duration, add_reading
from opprofd.analysis.window.history import History
from opprofd.analysis.window.merge import is_repeated, merge
from opprofd.analysis.window.stacks import Frame, decode_stacks
from opprofd.common.units import MS, SECOND
from opprofd.protos.v1.common_pb2 import ROLE_TRAINER, Gauge
from opprofd.protos.v1.inspect_pb2 import SOURCE_STATE_OK

START_NS = 1_767_225_600 * SECOND  # 2026-01-01T00:00:00Z
INTERVAL_NS = 2 * SECOND
MAIN = Frame("main", "/w/train.py", 10)
OPERATORS = {"aten::mm": 60, "aten::add": 25, "aten::relu": 14, "aten::tiny": 1}


def blank(sequence, pid=100, rank=None, attachment="a1", role=ROLE_TRAINER):
    draft = Draft()
    window = draft.window
    window.host, window.attachment_id, window.sequence = "n1", attachment, sequence
    window.process.pid, window.process.start_ticks, window.process.role = pid, 7, role
    window.process.name = "train.py"
    if rank is not None:
        window.process.rank = rank
    window.start_unix_ns, window.duration_ns = START_NS + (sequence - 1) * INTERVAL_NS, INTERVAL_NS
    return draft


def sampled(sequence, step_ms=100, weights=OPERATORS, seed=0, **identity):
    """A window of a busy trainer, with real sampling noise. Each operator is called from its own line."""
    draft = blank(sequence, **identity)
    window, chance = draft.window, random.Random(f"{seed} {sequence} {identity}")
    names = list(weights)
    operators = chance.choices(names, list(weights.values()), k=200)
    lines = chance.choices(names, list(weights.values()), k=100)
    for line, name in enumerate(names, 20):
        if count := operators.count(name):
            time_ns = count * 10 * MS
            window.native.operators.add(name=name, samples=count, self_ns=time_ns, total_ns=time_ns)
        if count := lines.count(name):
            stack = draft.stacks.index((MAIN, Frame("forward", "/w/train.py", line)))
            window.python.stacks.add(
                tid=1, thread="MainThread", training=True, stack=stack, samples=count, wall_ns=count * 20 * MS
            )
            window.python.stack_series.extend([stack] * count)
    window.python.phases.add(name="forward", wall_ns=INTERVAL_NS)
    for name, samples in (("python", 100), ("native", 200)):
        window.sources.add(
            name=name, state=SOURCE_STATE_OK, duration_ns=INTERVAL_NS, expected=samples, samples=samples
        )
    add_reading(window.host_figures.rss_bytes, 2**30, INTERVAL_NS, window.start_unix_ns)
    for _ in range(round(INTERVAL_NS / MS / step_ms) if step_ms else 0):
        add_duration(window.steps.counted, round(step_ms * MS * chance.uniform(0.95, 1.05)))
    return window


def live_report(windows):
    """What `attach` prints at the end, as JSON."""
    from opprofd.analysis.findings import diagnose

    history = History()
    for window in windows:
        history.add(window)
    return as_json(build_report(merge(windows), history.windows(), diagnose(history.windows())))


def as_json(document):
    return json.loads(msgspec.json.encode(document))


def record(path, windows):
    with RecordingWriter(path) as writer:
        writer.add(windows)
    assert writer.problem is None
    return path


def spelled_out(message, stacks=None):
    """A window as plain data, whatever the order of its rows and of its stack table."""
    if "stack_table" in message.DESCRIPTOR.fields_by_name:
        stacks = decode_stacks(message.stack_table)
    plain = {}
    for field, value in message.ListFields():
        if field.name == "stack":
            plain["stack"] = stacks[value]
        elif field.message_type is None:
            plain[field.name] = list(value) if is_repeated(field) else value
        elif field.message_type.GetOptions().map_entry:
            plain[field.name] = sorted(value.items())
        elif is_repeated(field):
            plain[field.name] = sorted((spelled_out(row, stacks) for row in value), key=repr)
        elif field.name != "stack_table":
            plain[field.name] = spelled_out(value, stacks)
    return plain


_STACKS = [(MAIN, Frame(name, "/w/model.py", line)) for name in "fg" for line in (1, 2)] + [(MAIN,), ()]
_NOT_TABLES = {"host", "attachment_id", "process", "sequence", "start_unix_ns", "duration_ns", "spans"}


def arbitrary(sequence, seed, **identity):
    """Random values in every field that the protos have, so that fields added later are tested too."""
    draft = blank(sequence, **identity)
    _fill(draft.window, draft, random.Random(seed), skip=_NOT_TABLES | {"stack_table", "last", "ended"})
    return draft.window


def _fill(message, draft, chance, skip=()):
    for field in message.DESCRIPTOR.fields:
        name = field.name
        if name in skip or "series" in name or chance.random() < 0.3:
            continue
        if field.message_type is Gauge.DESCRIPTOR:
            # Small whole numbers, whose sums a double holds exactly.
            add_reading(
                getattr(message, name), chance.randrange(5), chance.randint(1, 9), chance.randrange(4)
            )
        elif field.message_type is not None:
            for _ in range(chance.randint(1, 3) if is_repeated(field) else 1):
                _fill(
                    getattr(message, name).add() if is_repeated(field) else getattr(message, name),
                    draft,
                    chance,
                )
        elif name == "stack":
            message.stack = draft.stacks.index(chance.choice(_STACKS))
        elif field.type == field.TYPE_STRING:
            setattr(message, name, chance.choice("ab"))
        elif field.type in (field.TYPE_BOOL, field.TYPE_ENUM) or name in ("tid", "xid"):
            setattr(
                message, name, chance.random() < 0.5 if field.type == field.TYPE_BOOL else chance.randrange(2)
            )
        else:
            setattr(message, name, chance.randrange(1000))


@st.composite
def window_lists(draw, max_size=12):
    """Windows of two processes in any order, with gaps between them."""
    keys = draw(
        st.lists(
            st.tuples(st.integers(1, 2 * max_size), st.sampled_from([100, 101])),
            min_size=1,
            max_size=max_size,
            unique=True,
        )
    )
    return [arbitrary(sequence, draw(st.integers(0, 2**32)), pid=pid) for sequence, pid in keys]
