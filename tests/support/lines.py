"""Scoring sampled lines on tests/jobs/marked_lines.py, where an operator's name tells its line."""

import re
from collections import Counter

from opprofd.analysis.window.merge import merge_all
from opprofd.analysis.window.stacks import decode_stacks
from tests.support.jobs import JOBS

VERSIONS = ("3.8", "3.9", "3.10", "3.11", "3.12", "3.13", "3.14")
MARKED = JOBS / "marked_lines.py"


def marks(pattern=r"# (numpy\S+)", script=MARKED):
    lines = enumerate(script.read_text().splitlines(), 1)
    return {found[1]: number for number, line in lines if (found := re.search(pattern, line))}


def sampled_lines(windows):
    """Each row of the windows' sum, with its stack."""
    window = merge_all(windows)
    stacks = decode_stacks(window.stack_table)
    return [(row, stacks[row.stack]) for row in window.native.lines]


def score(windows, script=MARKED):
    """The samples of marked operators, counted as "right", "wrong" or "absent"."""
    truth, counts = marks(script=script), Counter()
    for row, stack in sampled_lines(windows):
        if row.name in truth:
            is_right = stack and (stack[-1].file, stack[-1].line) == (str(script), truth[row.name])
            counts["right" if is_right else "wrong" if stack else "absent"] += row.samples
    return counts
