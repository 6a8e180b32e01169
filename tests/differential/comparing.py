"""Judging each program by its bare and traced runs."""

import difflib
import random
import re
import tempfile
from collections import Counter
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from tests.differential.limits import KNOWN_LIMITS
from tests.differential.running import EXIT, START, Setup, run_all

FAMILIES = ("modules", "optimizers", "features", "interpreter", "sharded", "compiled", "trainers", "endings")


class Verdict(Enum):
    SAME = "same"
    """And each of its notes was made inside a window that the daemon read."""
    PARTLY_TRACED = "partly traced"
    """The same, but the window ended early, as it must when the job compiles, forks or profiles itself."""
    UNSTEADY = "unsteady"
    """It differs only where two bare runs do."""
    FAILS_BARE = "fails bare"
    KNOWN_LIMIT = "known limit"
    UNTRACED = "untraced"
    DIFFERS = "differs"


FAILURES = (Verdict.UNTRACED, Verdict.DIFFERS)


@dataclass
class Result:
    verdict: Verdict
    detail: str = ""


def compare(python, families=FAMILIES, seed=0, pattern="", sample=None, **options):
    """Each program's result by name. `sample` maps a family to the most that the seed picks from it.

    The programs are run bare a second time only if one differs, to tell harm from chance.
    """

    def choose(names):
        for family in families:
            members = [name for name in names if name.startswith(f"{family}/") and re.search(pattern, name)]
            yield from sorted(_shuffled(members, seed)[: (sample or {}).get(family)], key=members.index)

    with tempfile.TemporaryDirectory(prefix="opprofd-differential-") as cache:
        setup = Setup(str(python), tuple(families), seed, Path(cache), **options)
        bare = again = run_all(setup, choose, traced=False)
        traced = run_all(setup, choose, traced=True)
        if any(_new_differences(name, bare[name], traced[name]) for name in bare):
            again = run_all(setup, choose, traced=False)
    return {name: judge(name, bare[name], again[name], traced[name]) for name in bare}


def judge(name, bare, again, traced):
    unsteady = _differences(bare, again)
    if steady := [label for label in _new_differences(name, bare, traced) if label not in unsteady]:
        return Result(Verdict.DIFFERS, _describe(steady, bare, traced))
    if unsteady:
        return Result(Verdict.UNSTEADY, _describe(unsteady, bare, again))
    if bare.seen != traced.seen:
        return Result(Verdict.KNOWN_LIMIT, KNOWN_LIMITS[name][1])
    if "raised" in bare.seen:
        return Result(Verdict.FAILS_BARE, f"{bare.seen['raised']}\n{bare.seen['stderr']}")
    inside, notes = traced.notes_in_windows, len(traced.noted_unix_ns)
    if not inside and name not in (START, EXIT):
        return Result(Verdict.UNTRACED, "\n".join(sorted(traced.complaints)))
    if inside < notes:
        return Result(Verdict.PARTLY_TRACED, f"{inside} of {notes} notes were made in windows")
    return Result(Verdict.SAME)


def _differences(first, second):
    return [label for label in first.seen | second.seen if first.seen.get(label) != second.seen.get(label)]


def _new_differences(name, bare, traced):
    known, _ = KNOWN_LIMITS.get(name, ((), ""))
    return [label for label in _differences(bare, traced) if label not in known]


def _shuffled(names, seed):
    """One of each class, then a second of each, and so on: a single module may have a thousand samples."""
    turns, taken = {}, Counter()
    for name in random.Random(seed).sample(names, len(names)):
        group = name.rpartition("/")[0]
        turns[name] = taken[group]
        taken[group] += 1
    return sorted(turns, key=turns.get)


def _describe(labels, first, second):
    lines = []
    for label in labels:
        texts = (run.seen.get(label, "(absent)").replace("\\n", "\n").splitlines() for run in (first, second))
        changes = list(difflib.unified_diff(*texts, n=1, lineterm=""))[3:]
        lines += [f"{label}:", *(f"  {line[:300]}" for line in changes)]
    return "\n".join(lines)
