"""The one place where names are matched against the rules. Each file, and each name, is matched once."""

import re
from functools import lru_cache
from typing import NamedTuple

from opprofd.analysis.classify.frameworks import RULES
from opprofd.analysis.classify.rules import NOT_FILES, Activity, Fallback, Mark, RoleHint, Rule
from opprofd.analysis.window.stacks import Frame

_FILES = [(re.compile(rf"/(?:{rule.file})\Z", re.DOTALL), rule) for rule in RULES]


class Meaning(NamedTuple):
    phase: str | None
    fallback_phase: str | None
    activity: Activity
    role_hint: RoleHint
    marks: tuple[Mark, ...]


@lru_cache(maxsize=8192)
def meaning_of(file: str, name: str = "") -> Meaning:
    """Of a Python function in its file, or of another name with one of NOT_FILES."""
    name = name if file in NOT_FILES else name.rpartition(".")[2]
    found = [rule.meaning for rule in _rules_of(file) if re.fullmatch(rule.name, name, re.DOTALL)]
    return Meaning(
        next((one for one in found if isinstance(one, str)), None),
        next((one.phase for one in found if isinstance(one, Fallback)), None),
        min((one for one in found if isinstance(one, Activity)), default=Activity.UNCLASSIFIED),
        max((one for one in found if isinstance(one, RoleHint)), default=RoleHint.UNKNOWN),
        tuple(one for one in found if isinstance(one, Mark)),
    )


def is_marked(mark: Mark, *frames: Frame) -> bool:
    """Whether any of the frames is."""
    return any(mark in meaning_of(frame.file, frame.function).marks for frame in frames)


@lru_cache(maxsize=2048)
def _rules_of(file: str) -> list[Rule]:
    path = f"/{file}"  # PyTorch's traces give a library's path from its package on
    return [rule for pattern, rule in _FILES if pattern.search(path)]
