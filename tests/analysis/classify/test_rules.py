"""The rules of `classify/frameworks/`, and what a whole stack is judged to be doing."""

import re

import pytest

from opprofd.analysis.classify.activity import classify
from opprofd.analysis.classify.frameworks import RULES
from opprofd.analysis.classify.matching import meaning_of
from opprofd.analysis.classify.roles import role_hint_of
from opprofd.analysis.classify.rules import KERNEL, OPERATOR, PHASES, RANGE, Activity, Fallback, RoleHint
from opprofd.analysis.window.stacks import Frame

SITE = "/env/lib/python3.11/site-packages/"


def stack_of(calls, site=SITE):
    library = (Frame(call.split(":")[1], site + call.split(":")[0], 1) for call in calls)
    return (Frame("main", "/w/train.py", 1), *library)


def test_every_rule_is_well_formed():
    """A name's pattern is only compiled once a job shows its file."""
    for rule in RULES:
        re.compile(rule.name)
        phase = rule.meaning.phase if isinstance(rule.meaning, Fallback) else rule.meaning
        assert phase in PHASES or not isinstance(phase, str), rule


@pytest.mark.parametrize(
    ("calls", "activity"),
    [
        ([], Activity.UNCLASSIFIED),
        (["torch/nn/functional.py:relu"], Activity.FRAMEWORK),
        (["torch/cuda/__init__.py:synchronize"], Activity.GPU_SYNC),
        (["torch/distributed/distributed_c10d.py:barrier"], Activity.COLLECTIVE),
        (["threading.py:Event.wait"], Activity.LOCK_WAIT),
        (["queue.py:Queue.get", "threading.py:wait"], Activity.QUEUE_WAIT),
        (["torch/utils/data/dataloader.py:__next__", "multiprocessing/queues.py:get"], Activity.WORKER_WAIT),
        (["concurrent/futures/thread.py:_worker", "numpy/linalg/_linalg.py:svd"], Activity.FRAMEWORK),
        (["PIL/Image.py:open"], Activity.LOADING),
        (["jax/_src/compiler.py:backend_compile", "threading.py:wait"], Activity.COMPILE),
    ],
)
@pytest.mark.parametrize("site", [SITE, ""])
def test_the_activity_follows_from_library_frames(calls, activity, site):
    assert classify(stack_of(calls, site)).activity is activity


@pytest.mark.parametrize(
    ("kind", "name", "phase"),
    [
        (RANGE, "Optimizer.step#SGD.step", "optimizer"),
        (RANGE, "backward", "backward"),
        (RANGE, "my.backward", None),
        (OPERATOR, "backward", None),
        (OPERATOR, "AddmmBackward0", "backward"),
        (OPERATOR, "merged_adam_", "optimizer"),
        (KERNEL, "void ncclKernel_AllReduce<float>()", "communication"),
    ],
)
def test_names_in_traces_have_phases(kind, name, phase):
    assert meaning_of(kind, name).phase == phase


def test_a_worker_is_not_judged_by_the_frames_that_it_inherited():
    parent = ["torch/multiprocessing/spawn.py:start_processes", "multiprocessing/process.py:_bootstrap"]
    assert role_hint_of([stack_of(parent[:1])]) is RoleHint.SPAWNS_RANKS
    assert role_hint_of([stack_of(parent)]) is RoleHint.UNKNOWN
    worker = stack_of([*parent, "torch/utils/data/_utils/worker.py:_worker_loop"])
    assert role_hint_of([worker]) is RoleHint.LOADS_DATA
