"""Phases and roles of real training loops."""

import itertools
import json
from collections import Counter

import pytest

from opprofd.analysis.window import end_unix_ns
from opprofd.daemon.sources.python.formats import ThreadKey, ThreadSamples
from opprofd.daemon.sources.python.tally import StackTally
from opprofd.daemon.sources.python.thread_ids import PythonThread
from tests.support.jobs import wait_until
from tests.support.native import distance
from tests.support.needs import need_module
from tests.support.scripted_loops import backward, forward, own
from tests.support.stacks import Following, Sampling

LOOPS = "phase_loops.py"
STEP = {"forward", "backward", "optimizer", "data"}


def phase_times(windows):
    wall_ns = Counter()
    for window in windows:
        wall_ns.update({phase.name: phase.wall_ns for phase in window.python.phases})
    return wall_ns


def sample_phases(target, wanted, samples=400):
    """Samples until every wanted phase has been seen, and checks that no other takes much of the time."""
    with Sampling(target, hz=200) as sampling:
        sampling.until_samples(samples)
        sampling.until(lambda _: wanted <= set(phase_times(sampling.windows)), f"the phases {wanted}")
    wall_ns = phase_times(sampling.windows)
    assert sum(wall_ns[name] for name in wanted) > 0.75 * wall_ns.total(), wall_ns
    return sampling.windows


def test_every_phase_of_a_pytorch_loop_off_the_main_thread_agrees_with_its_own_clock(start_job):
    job = start_job(LOOPS, "torch_thread", env={"GLOO_SOCKET_IFNAME": "lo"})
    windows = sample_phases(job.pid, {*STEP, "communication", "checkpoint"}, samples=1500)
    assert {row.thread for row in windows[-1].python.stacks if row.training} == {"loop"}
    job.finish()
    first_ns, last_ns = windows[0].start_unix_ns, end_unix_ns(windows[-1])
    timed_ns = Counter()
    for (start_ns, phase), (end_ns, _) in itertools.pairwise(json.loads((job.folder / "marks").read_text())):
        timed_ns[phase] += max(0, min(end_ns, last_ns) - max(start_ns, first_ns))
    assert distance(phase_times(windows), timed_ns) < 0.1, (phase_times(windows), timed_ns)


@pytest.mark.matrix
def test_paddle_and_its_workers(start_job):
    need_module("paddle")
    job = start_job(LOOPS, "paddle_workers", env={"PYTHONWARNINGS": "ignore"})
    said_before = job.stderr
    following = Following(job.pid)
    wait_until(lambda: following.shape() and len(following.of_role("worker")) >= 2, "two epochs' workers")
    (trainer,) = following.of_role("trainer")
    sample_phases(trainer, STEP)
    assert (trainer.pid, trainer.process.framework) == (job.pid, "paddle")
    assert trainer.process.framework_version.startswith("3.")
    job.finish(silent=False)
    assert job.stderr == said_before


@pytest.mark.matrix
def test_hugging_face(start_job):
    need_module("transformers")
    job = start_job(LOOPS, "hugging_face", env={"PYTHONWARNINGS": "ignore", "HF_HUB_OFFLINE": "1"})
    sample_phases(job.pid, STEP)
    job.finish()


@pytest.mark.matrix
def test_lightning_whose_first_rank_starts_the_second(start_job):
    need_module("lightning")
    job = start_job(
        LOOPS, "lightning_ranks", ready=2, env={"PYTHONWARNINGS": "ignore", "GLOO_SOCKET_IFNAME": "lo"}
    )
    following = Following(job.pid)
    assert following.shape() == {("trainer", 0): 1, ("trainer", 1): 1}
    assert following.targets[0].process.rank == 0
    sample_phases(job.pid, {*STEP, "communication"})
    job.finish(silent=False)  # Lightning logs


@pytest.mark.matrix
def test_jax_without_jit(start_job):
    need_module("jax")
    job = start_job(LOOPS, "jax_eager", env={"JAX_PLATFORMS": "cpu"})
    (target,) = Following(job.pid).targets
    assert target.process.framework == "jax"
    sample_phases(target, {"forward", "backward"})
    job.finish()


def test_a_stack_that_lost_its_outer_frames_is_no_phase_of_its_own():
    def phases(counts):
        key, thread, tally = ThreadKey(1, 0, ""), PythonThread(1, ""), StackTally()
        series = [index for index, count in enumerate(counts.values()) for _ in range(count)]
        tally.add([ThreadSamples(key, list(counts), series)], {key: thread}, 1000)
        return tally.phases(thread)

    forwards, backwards = forward(0).stack, backward(0).stack
    torn = {(own("encode", 3),): 3, (): 1}
    assert phases({forwards: 2, backwards: 6, **torn}) == {"forward": 3000, "backward": 9000}
    assert phases({forwards: 3, **torn}) == {"forward": 3000, "other": 4000}  # no root is the usual one
