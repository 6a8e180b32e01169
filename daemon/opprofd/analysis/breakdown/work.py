"""From a row of the operator table, at a stack, to a slice."""

import re

from opprofd.analysis.breakdown import activities
from opprofd.analysis.breakdown.model import Slice
from opprofd.analysis.breakdown.thread import Thread
from opprofd.analysis.classify import labels
from opprofd.analysis.classify.matching import meaning_of
from opprofd.analysis.classify.rules import OPERATOR, Activity, Phase
from opprofd.analysis.classify.user_code import package_of
from opprofd.analysis.window import OTHER
from opprofd.analysis.window.stacks import Stack

_ACTIVITIES = {
    labels.PYTHON: activities.PYTHON,
    labels.GARBAGE_COLLECTION: activities.GC,
    labels.GIL_WAIT: activities.GIL,
    labels.COMMUNICATION: activities.COLLECTIVE,
    labels.COMPILING: activities.COMPILE,
    labels.UNSAMPLED: activities.UNKNOWN,
    OTHER: activities.UNKNOWN,
}
_OF_THE_FRAMEWORK = (labels.AUTOGRAD, labels.EXECUTOR, labels.POOL_WORK, labels.OPENMP_SPIN)
_FILE_ROW = re.compile(r"\(in (.*)\)", re.DOTALL)


def activity_of(name: str) -> str:
    if not labels.is_operator(name):
        return _ACTIVITIES.get(name, activities.NATIVE)
    is_collective = meaning_of(OPERATOR, name).phase == Phase.COMMUNICATION
    return activities.COLLECTIVE if is_collective else activities.OPERATOR


def is_backward(name: str) -> bool:
    by_name = "_backward" in name or name.rstrip("_").endswith("_grad")
    return by_name or name == labels.AUTOGRAD or meaning_of(OPERATOR, name).phase == Phase.BACKWARD


def work_at(thread: Thread, name: str, state: str | None, stack: Stack) -> Slice:
    activity = activity_of(name)
    if name == labels.CUDA and thread.site(stack).activity is Activity.GPU_SYNC:
        activity = activities.GPU
    one = thread.slice(activity, state, stack)
    if one.phase == Phase.OTHER and one.activity != activities.PROFILER and is_backward(name):
        one = one._replace(phase=Phase.BACKWARD)
    if one.activity == activities.NATIVE:
        return one._replace(package=_package(name, stack, thread.window.process.framework))
    if one.activity == activities.COLLECTIVE:
        one = one._replace(waits_for=activities.COLLECTIVE)
    is_named = one.activity in (activities.OPERATOR, activities.COLLECTIVE) and labels.is_operator(name)
    return one._replace(operator=name) if is_named else one


def _package(name: str, stack: Stack, framework: str) -> str:
    """A file's name says little. Its package is mostly that of the Python function which called into it."""
    if name in _OF_THE_FRAMEWORK and framework:
        return framework
    if not (in_file := _FILE_ROW.fullmatch(name)):
        return name.strip("()")
    caller = package_of(stack[-1].file) if stack else None
    return (
        labels.package_of_library(in_file[1])
        or (caller if in_file[1].startswith("_") else None)
        or in_file[1]
    )
