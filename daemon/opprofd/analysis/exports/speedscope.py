"""speedscope's own file format, with a profile for each thread, and others for what was traced."""

from typing import BinaryIO

import msgspec

from opprofd.analysis.exports.weights import NOT_PYTHON, TITLES, Measure
from opprofd.analysis.window.stacks import Frame

_SCHEMA = "https://www.speedscope.app/file-format-schema.json"


def write_speedscope(found: dict[str, Measure], weight: str, name: str, file: BinaryIO) -> None:
    shown = [weight, "operator"] if weight in ("wall", "cpu") and "operator" in found else [weight]
    frames: dict[Frame, int] = {}
    profiles = [
        {
            "type": "sampled",
            "name": f"{owner.title}: {TITLES[measure]}",
            "unit": "nanoseconds",
            "startValue": 0,
            "endValue": stacks.total(),
            "samples": [[frames.setdefault(frame, len(frames)) for frame in stack] for stack, _ in rows],
            "weights": [ns for _, ns in rows],
        }
        for measure in shown
        for owner, stacks in found[measure].items()
        for rows in [sorted(stacks.items())]
    ]
    document = {
        "$schema": _SCHEMA,
        "exporter": "opprofd",
        "name": name,
        "activeProfileIndex": 0,
        "shared": {"frames": list(map(_frame, frames))},
        "profiles": profiles,
    }
    file.write(msgspec.json.encode(document))


def _frame(frame: Frame) -> dict[str, str | int]:
    if frame.file in ("", *NOT_PYTHON):
        return {"name": frame.function}
    return {"name": frame.function, "file": frame.file, "line": frame.line}
