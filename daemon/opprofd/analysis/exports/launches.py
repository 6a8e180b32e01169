"""One row for each kernel, copy and memset, as Paddle's cuda_profiler wrote them: csv or kvp."""

import csv
import io
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import BinaryIO

import numpy as np

from opprofd.analysis.classify.user_code import user_frame
from opprofd.analysis.exports.chrome.writer import microseconds
from opprofd.analysis.exports.tables import cell as inert_cell
from opprofd.analysis.profile import Profile
from opprofd.analysis.traces.event_list import EventList
from opprofd.analysis.traces.events import Ints, KernelDetail, Kind
from opprofd.analysis.traces.inputs import kernel_detail
from opprofd.analysis.traces.nesting import NOWHERE, Nesting, of_parent
from opprofd.analysis.traces.summary.launches import Launches
from opprofd.analysis.traces.summary.sites import PHASES, Sites
from opprofd.analysis.window import rank_of
from opprofd.common.errors import OpprofdError, UsageError
from opprofd.common.text import printable
from opprofd.protos.v1.window_pb2 import Window

DEFAULT_COLUMNS = (
    *("gpustarttimestamp", "gpuendtimestamp", "method", "gputime", "cputime"),
    *("gridsize3d", "threadblocksize", "occupancy", "streamid"),
)
COLUMNS = (
    *DEFAULT_COLUMNS,
    *("kind", "device", "regperthread", "sharedmemory", "memtransfersize"),
    *("operator", "shapes", "module", "phase", "line", "label", "host", "pid", "rank"),
)

_ROWS_AT_ONCE = 2**14

_Column = tuple[Ints, Callable[[int], str]]
"""A number for each launch, and the function that writes one as text. Unknown is empty."""


def write_launches(
    profile: Profile, file: BinaryIO, form: str = "csv", columns: Sequence[str] | None = None
) -> None:
    """Rows are in start order within each traced window, and times are microseconds."""
    if form not in ("csv", "kvp"):
        raise UsageError(f"launches cannot be written as {form!r}", "choose csv or kvp")
    names = [name.strip().lower() for name in columns or DEFAULT_COLUMNS]
    if unknown := [name for name in names if name not in COLUMNS]:
        raise UsageError(f"launches have no column {unknown[0]!r}", f"choose from {', '.join(COLUMNS)}")
    if not any(window.traced.kernels for window in profile.totals):
        raise OpprofdError(
            f"there are no GPU launches in {profile.name}", "record a job that uses a GPU with --trace"
        )
    if form == "csv":
        file.write(",".join(names).encode() + b"\n")
    for label, window, events in profile.captures():
        for rows in _batches(_columns(label, window, events), names):
            file.write((_csv(rows) if form == "csv" else _kvp(names, rows)).encode())


def _csv(rows: list[tuple[str, ...]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(inert_cell, row) for row in rows)
    return text.getvalue()


def _kvp(names: list[str], rows: list[tuple[str, ...]]) -> str:
    def pair(name: str, cell: str) -> str:
        return f"{name}=[ " + f" {cell}".replace(" ]", r" \]")[1:] + " ]"

    lines = (
        " ".join(pair(name, cell) for name, cell in zip(names, row, strict=True) if cell) for row in rows
    )
    return "".join(line + "\n" for line in lines)


def _batches(columns: dict[str, _Column], names: list[str]) -> Iterator[list[tuple[str, ...]]]:
    order = np.argsort(columns["gpustarttimestamp"][0], kind="stable")
    for first in range(0, len(order), _ROWS_AT_ONCE):
        chosen = order[first : first + _ROWS_AT_ONCE]
        cells = (map(to_text, values[chosen].tolist()) for values, to_text in map(columns.__getitem__, names))
        yield list(zip(*cells, strict=True))


def _cell(value: object) -> str:
    return "" if value is None else printable(str(value))


def _columns(label: str, window: Window, events: EventList) -> dict[str, _Column]:
    sites = Sites(events, Nesting(events))
    launches = Launches(events, sites)
    work, rows, threads = events.rows[launches.work], events.rows, events.threads
    launch_ns = np.where(launches.launch == NOWHERE, -1, rows["duration_ns"][launches.launch])
    rank = rank_of(window)

    def text(values: Ints, to_text: Callable[[int], object]) -> _Column:
        """For columns whose values repeat."""
        return values, cache(lambda value: _cell(to_text(value)))

    def detail(to_text: Callable[[KernelDetail], object]) -> _Column:
        return text(work["detail"], lambda index: to_text(kernel_detail(events.strings[index])))

    def of_operator(values: Ints) -> Ints:
        return of_parent(values, launches.operator)

    def constant(value: object) -> _Column:
        return text(work["kind"], lambda _: value)

    def line(stack: int) -> str | None:
        frame = user_frame(sites.frames(stack))
        return f"{frame.file}:{frame.line}" if frame else None

    string = events.strings.__getitem__
    return {
        "gpustarttimestamp": (work["start_unix_ns"], microseconds),
        "gpuendtimestamp": (work["start_unix_ns"] + work["duration_ns"], microseconds),
        "method": text(work["name"], string),
        "gputime": (work["duration_ns"], microseconds),
        "cputime": (launch_ns, lambda ns: microseconds(ns) if ns >= 0 else ""),
        "gridsize3d": detail(lambda d: ", ".join(map(str, d.grid))),
        "threadblocksize": detail(lambda d: ", ".join(map(str, d.block))),
        "occupancy": detail(
            lambda d: None if d.occupancy_percent is None else f"{d.occupancy_percent / 100:.3f}"
        ),
        "streamid": text(work["thread"], lambda index: threads[index].tid),
        "kind": text(work["kind"], lambda kind: Kind(kind).name.lower()),
        "device": text(work["thread"], lambda index: threads[index].device),
        "regperthread": detail(lambda d: d.registers_per_thread),
        "sharedmemory": detail(lambda d: d.shared_memory_bytes),
        "memtransfersize": text(work["size_bytes"], lambda size: size or None),
        "operator": text(launches.operator_names(), launches.operator_name),
        "shapes": text(of_operator(rows["shapes"]), string),
        "module": text(of_operator(sites.module), string),
        "phase": text(of_operator(sites.phase), PHASES.__getitem__),
        "line": text(launches.stack, line),
        "label": constant(label),
        "host": constant(window.host),
        "pid": constant(window.process.pid),
        "rank": constant(rank),
    }
