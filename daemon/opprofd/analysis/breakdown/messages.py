"""A breakdown as a table of a window, for subscribers that do not derive it themselves."""

from collections.abc import Sequence

from opprofd.analysis.breakdown import activities
from opprofd.analysis.breakdown.model import Row
from opprofd.analysis.classify.rules import Phase
from opprofd.analysis.window.stacks import Frame, StackInterner, decode_stacks
from opprofd.protos.v1.window_pb2 import Window

_OPTIONAL = ("state", "operator", "package", "waits_for", "within", "module")


def write_rows(window: Window, rows: Sequence[Row]) -> None:
    """Each line is added to the end of the window's stack table."""
    table, indices = window.stack_table, dict[Frame | None, int]({None: 0})
    if not table.stacks:
        StackInterner(table)
    strings = {text: index for index, text in enumerate(table.strings)}
    for frame in dict.fromkeys(row.frame for row in rows if row.frame):
        for text in (frame.function, frame.file):
            if text not in strings:
                strings[text] = len(table.strings)
                table.strings.append(text)
        indices[frame] = len(table.stacks)
        table.stacks.add(frames=[len(table.frames)])
        table.frames.add(function=strings[frame.function], file=strings[frame.file], line=frame.line)
    for row in rows:
        window.breakdown.add(
            activity=row.activity,
            phase=row.phase,
            stack=indices[row.frame],
            wall_ns=row.wall_ns,
            estimated=row.estimated,
            **{name: getattr(row, name) for name in _OPTIONAL},
        )


def read_rows(window: Window) -> list[Row]:
    stacks = decode_stacks(window.stack_table)
    parts = sorted((part for part in window.breakdown if part.wall_ns > 0), key=lambda part: -part.wall_ns)
    total_ns = sum(part.wall_ns for part in parts)
    return [
        Row(
            activity=part.activity or activities.UNKNOWN,
            phase=part.phase or Phase.OTHER,
            frame=next((frame for frame in stacks[part.stack] if frame.file), None),
            estimated=part.estimated,
            wall_ns=part.wall_ns,
            share=part.wall_ns / total_ns,
            **{name: getattr(part, name) or None for name in _OPTIONAL},
        )
        for part in parts
    ]
