"""pprof's format. Each measure is a sample type of its own, so no tool adds two of them."""

from collections.abc import Sequence
from functools import cache

from opprofd.analysis.exports.weights import NOT_PYTHON, Measure, Owner
from opprofd.analysis.window import spans_of, union
from opprofd.analysis.window.stacks import Frame, Stack
from opprofd.common.text import printable
from opprofd.protos.pprof.v1 import profile_pb2 as pprof
from opprofd.protos.v1.window_pb2 import Window

_SAMPLE_TYPES = {"wall": "wall", "cpu": "cpu", "operator": "traced_operator", "gpu": "traced_gpu"}
_MAPPING_ID = 1


def pprof_message(found: dict[str, Measure], weight: str, totals: Sequence[Window]) -> pprof.Profile:
    covered = union(span for window in totals for span in spans_of(window))
    profile = pprof.Profile(
        start_unix_ns=covered[0][0], duration_ns=sum(end - start for start, end in covered)
    )
    strings = {"": 0}

    def string(text: str) -> int:
        return strings.setdefault(printable(text), len(strings))  # pprof prints names to a terminal

    @cache
    def function_id(name: str, file: str) -> int:
        number = len(profile.functions) + 1
        return profile.functions.add(id=number, name=string(name), filename=string(file)).id

    @cache
    def location_id(frame: Frame) -> int:
        file = "" if frame.file in NOT_PYTHON else frame.file
        line = pprof.Line(function_id=function_id(frame.function, file), line=frame.line)
        return profile.locations.add(id=len(profile.locations) + 1, mapping_id=_MAPPING_ID, lines=[line]).id

    for name in found:
        profile.sample_types.add(name=string(_SAMPLE_TYPES[name]), unit=string("nanoseconds"))
    profile.default_sample_type = string(_SAMPLE_TYPES[weight])
    profile.period_type.CopyFrom(profile.sample_types[0])
    profile.period = _period_ns(totals) if "wall" in found else 1
    profile.mappings.add(
        id=_MAPPING_ID,
        filename=string("python"),
        has_functions=True,
        has_filenames=True,
        has_line_numbers=True,
    )
    for (owner, stack), values in _samples(found).items():
        tags = {"process": owner.process, "thread": owner.thread, "host": owner.host, "job": owner.job}
        tags["rank"] = "" if owner.rank is None else str(owner.rank)  # as a number, rank 0 would be no label
        labels = [pprof.Label(key=string(key), text=string(text)) for key, text in tags.items() if text]
        profile.samples.add(location_ids=map(location_id, reversed(stack)), values=values, labels=labels)
    profile.strings.extend(strings)
    return profile


def _period_ns(totals: Sequence[Window]) -> int:
    """The mean time that a sampled stack stands for. The values are times already, so no tool scales by it."""
    rows = [row for window in totals for row in window.python.stacks if row.samples > 0]
    return max(sum(row.wall_ns for row in rows) // max(sum(row.samples for row in rows), 1), 1)


def _samples(found: dict[str, Measure]) -> dict[tuple[Owner, Stack], list[int]]:
    samples: dict[tuple[Owner, Stack], list[int]] = {}
    for column, measure in enumerate(found.values()):
        for owner, stacks in measure.items():
            for stack, ns in stacks.items():
                samples.setdefault((owner, stack), [0] * len(found))[column] = ns
    return samples
