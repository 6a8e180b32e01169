"""Telling the model's part of a step from what a job does around it."""

import re
from collections.abc import Hashable
from functools import lru_cache
from itertools import islice

from opprofd.analysis.breakdown import Slice, activities
from opprofd.analysis.breakdown.places import place_of
from opprofd.analysis.classify.matching import meaning_of
from opprofd.analysis.classify.rules import MODEL_PHASES, Activity, Mark, Phase
from opprofd.analysis.classify.user_code import short_path
from opprofd.analysis.findings import thresholds
from opprofd.analysis.findings.rows import Rows
from opprofd.analysis.window.stacks import Frame, Stack

FRAMEWORKS = ("torch", "paddle", "jax", "jaxlib")
"""Their packages. A job may well have several, such as JAX beside PyTorch's loader."""

_ARRAY_LIBRARIES = ("numpy", "scipy")
_ARRAY_OPERATORS = ("numpy.", "cblas_")
_PRODUCTS = re.compile(
    r"mm(_|$|Backward)|matmul|linear|conv|attention|rnn|lstm|gru|dot|einsum|ynn", re.IGNORECASE
)
_INTERNAL = re.compile(r"<|(^|\.)_[a-z]|wrapper")
_ONLY_WAIT = ("threading", "queue", "multiprocessing", "concurrent")


def is_array_work(row: Slice) -> bool:
    return (row.operator or "").startswith(_ARRAY_OPERATORS) or row.package in _ARRAY_LIBRARIES


def is_tensor_work(row: Slice) -> bool:
    return row.activity == activities.OPERATOR and not is_array_work(row)


def is_product(row: Slice) -> bool:
    """Or a convolution, attention or a recurrent layer: what a healthy model spends its time on."""
    return bool(_PRODUCTS.search(row.operator or ""))


def is_autograds(row: Slice) -> bool:
    """The backward pass, but for the user's own Python in a hook or a custom function, which is its own fault."""
    is_users = row.activity == activities.PYTHON and row.stack[-1:] == (row.frame,)
    return row.phase == Phase.BACKWARD and not is_users


def is_asleep(row: Slice) -> bool:
    """Without sampled waits, the kernel still says that it slept."""
    unnamed = row.activity == activities.UNKNOWN and row.state == activities.SLEEPING
    return unnamed or row.activity in (activities.SLEEP, activities.IO, activities.LOCK, activities.DATA)


def is_outside_modules(row: Slice) -> bool:
    """All of a trainer's hook counts as the forward pass, such as Lightning's training_step. This is the rest."""
    phases = (meaning_of(frame.file, frame.function).phase for frame in row.stack)
    return row.phase == Phase.OTHER or (row.phase == Phase.FORWARD and bool(row.stack) and not any(phases))


def user_path(row: Slice) -> Stack:
    return place_of(row.stack).site.path or tuple(filter(None, [row.frame]))


def called(row: Slice) -> Stack:
    """The frames inside the user's innermost line."""
    line = place_of(row.stack).line
    return row.stack[len(row.stack) - row.stack[::-1].index(line) :] if line in row.stack else ()


def activity_of(frame: Frame) -> Activity:
    return meaning_of(frame.file, frame.function).activity


def is_housekeeping(frame: Frame) -> bool:
    """A framework's own function that does not run a model: it prints, builds, saves or loads."""
    meaning = meaning_of(frame.file, frame.function)
    return meaning.phase == Phase.CHECKPOINT or Mark.PRINTS in meaning.marks or Mark.BUILDS in meaning.marks


def restores(row: Slice) -> bool:
    """Of a row in the checkpoint phase: it loads a state, and does not save one."""
    frames = (
        frame for frame in row.stack if meaning_of(frame.file, frame.function).phase == Phase.CHECKPOINT
    )
    return any("load" in frame.function.rpartition(".")[2] for frame in islice(frames, 1))


@lru_cache(maxsize=8192)
def library_of(frame: Frame) -> str:
    """Its package, or its module of the standard library."""
    return short_path(frame.file).partition("/")[0].removesuffix(".py")


class Model:
    """Where a thread runs its model, and through which libraries. It is false in a job that has none."""

    def __init__(self, rows: Rows) -> None:
        own = rows.in_phase(*MODEL_PHASES, Phase.EVALUATION) or rows.where(is_tensor_work)
        operators = own.where(lambda row: is_tensor_work(row) and not self.scores(row))
        ways = operators.by(lambda row: frozenset(map(library_of, called(row))))
        usual = (names for names, way in ways.items() if way.part_of(operators) >= thresholds.NOTABLE)
        self._libraries = {name for names in usual for name in names}
        self._on_the_way = {
            _function(frame) for row in own - own.where(is_outside_modules) for frame in row.stack
        }
        self._functions = {_function(frame) for path in (operators or own).by(user_path) for frame in path}
        self.lines = {frame for path in own.by(user_path) for frame in path}
        """The user's lines that lead to it."""
        self._calls: dict[tuple[Stack, str], Frame | None] = {}
        self._first = (own.in_phase(Phase.FORWARD) or own).by(user_path)

    def __bool__(self) -> bool:
        return bool(self._first)

    def library_call(self, row: Slice) -> Frame | None:
        """Where the user's line enters library code that has no part in running the model.

        Outside its modules, that is also any branch of a trainer or a generator that never leads to them.
        """
        if (key := (row.stack, row.phase)) not in self._calls:
            is_outside = bool(self._on_the_way) and is_outside_modules(row)
            self._calls[key] = next((one for one in called(row) if not self._runs_it(one, is_outside)), None)
        return self._calls[key]

    def library_part(self, row: Slice) -> Hashable:
        """The library, or the branch of one that also runs the model."""
        call = self.library_call(row)
        return call and (_function(call) if library_of(call) in self._libraries else library_of(call))

    def usual_call(self, rows: Rows) -> str | None:
        """The library function in which most of them are, by a name that its users know."""
        for name, own in rows.by(self._name_of_call).items():
            return name if own.part_of(rows) > 1 / 2 and name.partition(".")[0] not in _ONLY_WAIT else None
        return None

    def _name_of_call(self, row: Slice) -> str | None:
        if (entry := self.library_call(row)) is None:
            return None
        library, frames = library_of(entry), called(row)
        names = (frame.function for frame in frames[frames.index(entry) :] if library_of(frame) == library)
        known = next((name for name in names if not _INTERNAL.search(name)), None)
        return f"{library}.{known}" if known else library

    @staticmethod
    def scores(row: Slice) -> bool:
        """A library's metrics may be modules, but they are no part of the model."""
        return any(library_of(frame) == "torchmetrics" for frame in called(row))

    def _runs_it(self, frame: Frame, is_outside: bool) -> bool:
        library = library_of(frame)
        if library in _ARRAY_LIBRARIES or is_housekeeping(frame) or activity_of(frame) is Activity.LOADING:
            return False
        is_generated = not frame.file.endswith(".py")
        in_framework = meaning_of(frame.file).activity is Activity.FRAMEWORK
        is_known = _function(frame) in self._on_the_way if is_outside else library in self._libraries
        return in_framework or is_generated or is_known

    def fork(self, row: Slice) -> tuple[Stack, Stack]:
        """The user's frames: those in functions that lead to the model, and the rest."""
        path = user_path(row)
        depth = next(
            (n for n, frame in enumerate(path) if _function(frame) not in self._functions), len(path)
        )
        return path[:depth], path[depth:]

    def follows(self, path: Stack) -> bool:
        """Whether its lines come after that of `path`, in the function where their calls part."""
        later = 0.0
        for other, own in self._first.items():
            parted = [(mine, its) for mine, its in zip(path, other, strict=False) if mine != its]
            for mine, its in parted[:1]:
                if _function(mine) == _function(its):
                    later += own.share if its.line > mine.line else -own.share
        return later > 0


def _function(frame: Frame) -> tuple[str, str]:
    return frame.function, frame.file
