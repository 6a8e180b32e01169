"""Folded stacks: `process;thread;outer;inner MICROSECONDS`, a line for each stack of one measure."""

from functools import cache
from typing import BinaryIO

from opprofd.analysis.exports.weights import Measure, frame_title
from opprofd.analysis.window.stacks import Frame
from opprofd.common.text import printable


def write_folded(measure: Measure, file: BinaryIO) -> None:
    @cache
    def title(frame: Frame) -> str:
        return _escape(frame_title(frame))

    total_ns = written_us = 0
    for owner, stacks in measure.items():
        roots = [_escape(name) for name in (owner.process, owner.thread) if name]
        for stack, ns in sorted(stacks.items()):
            # Rounding the running total keeps the sum right, however many short kernels there are.
            total_ns += ns
            if us := (total_ns + 500) // 1000 - written_us:
                written_us += us
                file.write(f"{';'.join([*roots, *map(title, stack)])} {us}\n".encode())


def _escape(name: str) -> str:
    """The format has no quoting."""
    return printable(name).replace(";", r"\x3b") or "(unnamed)"
