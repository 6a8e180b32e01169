"""pprof's profile.proto. Each measure is a sample type of its own, so no tool adds two of them.

The wire format is written here, since a second copy of that proto in a process would clash with the
ones that TensorFlow and JAX register.
"""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from functools import cache
from typing import BinaryIO

from opprofd.analysis.exports.weights import KERNEL, OPERATOR, Measure, Owner
from opprofd.analysis.stacks import Frame, Stack
from opprofd.analysis.text import printable
from opprofd.analysis.windows import spans_of, union
from opprofd.protos.v1.window_pb2 import Window

_SAMPLE_TYPES = {"wall": "wall", "cpu": "cpu", "operator": "traced_operator", "gpu": "traced_gpu"}
_VARINT, _LENGTH_DELIMITED = 0, 2
_MAPPING_ID = 1


class _Profile(IntEnum):
    SAMPLE_TYPE = 1
    SAMPLE = 2
    MAPPING = 3
    LOCATION = 4
    FUNCTION = 5
    STRING_TABLE = 6
    TIME_NANOS = 9
    DURATION_NANOS = 10
    DEFAULT_SAMPLE_TYPE = 14


_FIELDS = {
    "ValueType": {"type": 1, "unit": 2},
    "Sample": {"location_id": 1, "value": 2, "process_label": 3, "thread_label": 3},
    "Label": {"key": 1, "str": 2},
    "Mapping": {"id": 1, "filename": 5, "has_functions": 7, "has_filenames": 8, "has_line_numbers": 9},
    "Location": {"id": 1, "mapping_id": 2, "line": 4},
    "Line": {"function_id": 1, "line": 2},
    # With no system_name, pprof leaves the name alone: else it would cut `<module>` as a C++ template.
    "Function": {"id": 1, "name": 2, "filename": 4},
}


def write_pprof(found: dict[str, Measure], weight: str, totals: Sequence[Window], file: BinaryIO) -> None:
    covered = union(span for window in totals for span in spans_of(window))
    strings: dict[str, int] = {"": 0}
    functions: dict[tuple[str, str], int] = {}
    locations: dict[Frame, int] = {}

    def string(text: str) -> int:
        return strings.setdefault(printable(text), len(strings))  # pprof prints names to a terminal

    def write(field: _Profile, value: int | bytes) -> None:
        file.write(_field(field, value))

    @cache
    def location_id(frame: Frame) -> bytes:
        return _varint(locations.setdefault(frame, len(locations) + 1))

    @cache
    def label(key: str, text: str) -> bytes:
        return _message("Label", key=string(key), str=string(text)) if text else b""

    for name in found:
        value_type = _message("ValueType", type=string(_SAMPLE_TYPES[name]), unit=string("nanoseconds"))
        write(_Profile.SAMPLE_TYPE, value_type)
    for (owner, stack), values in _samples(found).items():
        sample = _message(
            "Sample",
            location_id=b"".join(map(location_id, reversed(stack))),
            value=_packed(values),
            process_label=label("process", owner.process),
            thread_label=label("thread", owner.thread),
        )
        write(_Profile.SAMPLE, sample)
    symbolized = {"has_functions": 1, "has_filenames": 1, "has_line_numbers": 1}
    write(_Profile.MAPPING, _message("Mapping", id=_MAPPING_ID, filename=string("python"), **symbolized))
    for frame, number in locations.items():
        source = "" if frame.file in (OPERATOR, KERNEL) else frame.file
        function = functions.setdefault((frame.function, source), len(functions) + 1)
        line = _message("Line", function_id=function, line=frame.line)
        write(_Profile.LOCATION, _message("Location", id=number, mapping_id=_MAPPING_ID, line=line))
    for (name, source), number in functions.items():
        write(_Profile.FUNCTION, _message("Function", id=number, name=string(name), filename=string(source)))
    write(_Profile.TIME_NANOS, covered[0][0])
    write(_Profile.DURATION_NANOS, sum(end - start for start, end in covered))
    write(_Profile.DEFAULT_SAMPLE_TYPE, string(_SAMPLE_TYPES[weight]))
    for text in strings:
        write(_Profile.STRING_TABLE, text.encode())


def _samples(found: dict[str, Measure]) -> dict[tuple[Owner, Stack], list[int]]:
    samples: dict[tuple[Owner, Stack], list[int]] = {}
    for column, measure in enumerate(found.values()):
        for owner, stacks in measure.items():
            for stack, ns in stacks.items():
                samples.setdefault((owner, stack), [0] * len(found))[column] = ns
    return samples


def _message(kind: str, /, **values: int | bytes) -> bytes:
    return b"".join(_field(_FIELDS[kind][name], value) for name, value in values.items() if value)


def _field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3 | _VARINT) + _varint(value)
    return _varint(number << 3 | _LENGTH_DELIMITED) + _varint(len(value)) + value


def _packed(values: Iterable[int]) -> bytes:
    return b"".join(map(_varint, values))


def _varint(value: int) -> bytes:
    value &= 2**64 - 1
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
