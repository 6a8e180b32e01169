"""Phases and roles of real training loops."""

import pytest

from tests.support.jobs import wait_until
from tests.support.needs import need_module
from tests.support.stacks import Following, Sampling

LOOPS = "phase_loops.py"
STEP = {"forward", "backward", "optimizer", "data"}


def sample_phases(target, wanted):
    """Samples until every wanted phase has been seen, and checks that no other takes much of the time."""

    def wall_ns(names):
        return sum(
            phase.wall_ns for one in sampling.windows for phase in one.python.phases if phase.name in names
        )

    with Sampling(target) as sampling:
        sampling.until_samples(150)
        sampling.until(lambda _: all(wall_ns({name}) for name in wanted), f"the phases {wanted}")
        rest = {"other", "communication", "checkpoint", *STEP} - wanted
        sampling.until(lambda _: wall_ns(wanted) > wall_ns(rest), "them to take most of the time")
    return sampling.windows


def test_every_phase_of_a_pytorch_loop_off_the_main_thread(start_job):
    job = start_job(LOOPS, "torch_thread", env={"GLOO_SOCKET_IFNAME": "lo"})
    windows = sample_phases(job.pid, {*STEP, "communication", "checkpoint"})
    assert {row.thread for row in windows[-1].python.stacks if row.training} == {"loop"}
    job.finish()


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
