"""The reader of Paddle's Chrome traces, dynamic and static."""

import re
from functools import cache

import numpy as np

from opprofd.analysis.traces.events import ABSENT, GPU_KINDS, Kind
from opprofd.analysis.traces.nesting import NOWHERE, Nesting
from opprofd.analysis.traces.read.base import Reader, Row
from opprofd.analysis.traces.read.records import Record
from opprofd.analysis.traces.read.scanner import Scanner

_KINDS = {
    "Operator": Kind.OPERATOR,
    "PythonUserDefined": Kind.RANGE,
    "ProfileStep": Kind.STEP,
    "Forward": Kind.MODULE,
    "Communication": Kind.COLLECTIVE,
    "CudaRuntime": Kind.LAUNCH,
    "Kernel": Kind.KERNEL,
    "Memcpy": Kind.MEMCPY,
    "Memset": Kind.MEMSET,
    "Allocate": Kind.ALLOCATION,
    "Free": Kind.ALLOCATION,
}
_PHASES = {"Backward": "backward", "Optimization": "optimizer", "Dataloader": "data"}
_DURATION_SUFFIX = re.compile(r"\[[0-9.]+ [num]?s\]\Z")
_LONGEST_SUFFIX = 32
_DECORATION = re.compile(r"\A(pd_op\.|onednn_op\.|Global_)| (dygraph|grad_node|trace_op)\Z")
_GRADIENT_NODE = re.compile(r"(\w+?)GradNode(Final|Compat)?\Z")
_GRADIENT = re.compile(r".*_grad_?\Z|.*GradNode")
_INFER_META = re.compile(r"\w+_grad infer_meta\Z")
_PLACE = re.compile(r"Place\((.*)\)\Z")
_OFFSET = re.compile(r"([0-9]{1,15})\.([0-9]{3}) us\Z")


def looks_like_paddle(scanner: Scanner) -> bool:
    """Its categories are also those of PyTorch's traces of 2021, so they cannot tell."""
    numbered = any(scanner.field(key) is not None for key in ("span_index", "span_indx"))
    return numbered or re.search(rb'"tid":\s*"\d+\((C\+\+|Python)\)"', scanner.sample) is not None


class PaddleReader(Reader):
    def __init__(self) -> None:
        super().__init__("paddle")
        self._origin_ns: int | None = None
        self._meanings = cache(self._meaning)

    def _row(self, record: Record, start_ns: int, duration_ns: int) -> Row | None:
        args, label = record.args, record.name
        suffix = _DURATION_SUFFIX.search(label, max(0, len(label) - _LONGEST_SUFFIX))
        kind, name, backward = self._meanings(record.cat, label[: suffix.start()] if suffix else label)
        start_ns = self._precise_start(start_ns, args.start_time)
        if kind in GPU_KINDS:
            return self._gpu_row(kind, name, record, start_ns, duration_ns)
        size, held = 0, ABSENT
        if kind is Kind.ALLOCATION:
            name = self._strings(_PLACE.sub(r"\1", args.place))
            size, held = args.increase_bytes, args.current_allocated
        elif record.ph != "X":
            return None
        thread = self._threads(record.pid, record.tid, ABSENT)
        shapes, dtypes = self._shapes(bytes(args.input_shapes)), self._dtypes(bytes(args.input_dtypes))
        link = args.correlation_id
        return kind, name, thread, start_ns, duration_ns, link, backward, shapes, dtypes, 0, 0, size, held, 0

    def _precise_start(self, whole_ns: int, since_origin: str) -> int:
        """`ts` is cut to microseconds, too coarse to nest by. `start_time` counts from the trace's origin."""
        offset = _OFFSET.match(since_origin)
        if not offset:
            return whole_ns
        offset_ns = int(offset[1] + offset[2])
        if self._origin_ns is None:
            self._origin_ns = whole_ns - offset_ns
        start_ns = self._origin_ns + offset_ns
        return start_ns if abs(start_ns - whole_ns) <= 2000 else whole_ns

    def _meaning(self, category: str, name: str) -> tuple[Kind, int, bool]:
        if category in _PHASES:
            return Kind.PHASE, self._strings(_PHASES[category]), False
        kind = _KINDS.get(category, Kind.INTERNAL)
        if kind is not Kind.OPERATOR:
            return kind, self._strings(name), False
        name = _DECORATION.sub("", name[:1024])
        if node := _GRADIENT_NODE.match(name):
            name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", node[1]).lower() + "_grad"
        return kind, self._strings(name), _GRADIENT.match(name) is not None

    def _note(self, record: Record) -> None:
        if record.name == "thread_name":
            name = re.sub(r"\Athread \d+:|\((C\+\+|Python)\)\Z", "", record.args.name)
            record.args = type(record.args)(name=name)
        super()._note(record)

    def _complete(self, scanner: Scanner) -> None:
        """A gradient node's class only resembles its operator's name, which its `infer_meta` part has."""
        events = self.events
        nesting = Nesting(events)
        parts = np.flatnonzero(events.named(_INFER_META, Kind.INTERNAL))
        nodes = nesting.innermost(events.of_kind(Kind.OPERATOR))[parts]
        names, backward = events.rows["name"], events.rows["backward"]
        for part, node in zip(parts[::-1].tolist(), nodes[::-1].tolist(), strict=True):
            if node != NOWHERE and backward[node]:
                names[node] = self._strings(events.strings[names[part]].removesuffix(" infer_meta"))
