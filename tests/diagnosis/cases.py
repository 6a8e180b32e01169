"""The suite's jobs, each with the fault that was planted in it."""

import contextlib
from dataclasses import dataclass

import psutil

from tests.support.jobs import Job

_TORCHRUN = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1")
_HANG_S = 5


@dataclass(frozen=True)
class Case:
    script: str
    name: str
    kind: str | None = None  # None: healthy
    function: str | None = None  # None: no line is at fault
    rank: int | None = None
    even_steps: bool = False  # then the step time is compared with the job's own step time
    extra: bool = False

    @property
    def seconds(self):
        return _HANG_S if self.kind == "hang" else None

    def start(self, start_job=Job, **options):
        if self.script == "ranks":
            options |= {"python_args": _TORCHRUN, "ready": 2, "env": {"GLOO_SOCKET_IFNAME": "lo"}}
        return start_job(f"diagnosis/{self.script}.py", self.name, **options)

    def is_met_by(self, findings):
        if self.kind is None or not findings:
            return self.kind is None and not findings
        first = findings[0]
        function = first.frame.function.rpartition(".")[2] if first.frame else None
        return (
            first.kind == self.kind and self.function in (None, function) and self.rank in (None, first.rank)
        )


def kill_tree(job):
    """torchrun gives each rank a session of its own, which the job's process group does not reach."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for child in psutil.Process(job.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
    job.kill()


CASES = {
    case.name: case
    for case in (
        Case("inputs", "sleeping_workers", "data_loading", "fetch_record"),
        Case("inputs", "busy_getitem", "data_loading", "__getitem__", even_steps=True),
        Case("inputs", "hand_written", "data_loading", "pull", even_steps=True),
        Case("inputs", "slow_collate", "data_loading", "pad", extra=True),
        Case("inputs", "prefetch_thread", "data_loading", "refill", even_steps=True, extra=True),
        Case("inputs", "spawned_parser", "data_loading", "__iter__", extra=True),
        Case("inputs", "paddle_loader", "data_loading", "fetch_array", extra=True),
        Case("inputs", "torch_save", "checkpoint", "keep"),
        Case("inputs", "pickled", "checkpoint", "persist"),
        Case("interpreter", "many_objects", "gc", "annotate"),
        Case("interpreter", "collects_each_step", "gc", "tidy", even_steps=True),
        Case("interpreter", "counting_thread", "gil", "watch_metrics", even_steps=True),
        Case("interpreter", "parsing_pool", "gil", "scan_logs"),
        Case("interpreter", "tiny_recurrence", "small_operators", "forward"),
        Case("interpreter", "element_loop", "small_operators", "clamp_each", even_steps=True),
        Case("interpreter", "pairwise_metric", "python_overhead", "score", even_steps=True),
        Case("interpreter", "copies_in_forward", "python_overhead", "settings", even_steps=True),
        Case(
            "interpreter",
            "waits_after_step",
            "python_overhead",
            "report_progress",
            even_steps=True,
            extra=True,
        ),
        Case("resources", "too_many_threads", "cpu_contention"),
        Case("resources", "noisy_neighbours", "cpu_contention"),
        Case("resources", "busy_children", "cpu_contention", extra=True),
        Case("resources", "keeps_outputs", "memory_growth"),
        Case("resources", "keeps_graphs", "memory_growth"),
        Case("resources", "gains_a_loop", "slowdown", "rebalance"),
        Case("resources", "shape_grows", "slowdown", "attend"),
        Case("resources", "short_steps_gain_a_wait", "slowdown", "upload", extra=True),
        Case("ranks", "slow_shard", "straggler", "read_shard", rank=1, even_steps=True),
        Case("ranks", "chatty_leader", "straggler", "summarise", rank=0),
        Case("ranks", "slow_worker_on_one_rank", "straggler", "__getitem__", rank=1, extra=True),
        Case("ranks", "one_never_arrives", "hang", "await_signal", rank=1),
        Case("ranks", "one_spins", "hang", "retry", rank=0, extra=True),
        Case("stuck", "deadlock", "hang", "update_table"),
        Case("stuck", "stuck_worker", "hang", "read_blob"),
        Case("stuck", "polls", "hang", "await_file", extra=True),
        Case("stuck", "dead_producer", "hang", "next_result", extra=True),
        Case("healthy", "conv_net", even_steps=True),
        Case("healthy", "transformer", even_steps=True),
        Case("ranks", "healthy", even_steps=True),
        Case("healthy", "hugging_face", even_steps=True),
        Case("healthy", "lightning", even_steps=True),
        Case("healthy", "paddle_net", even_steps=True),
        Case("healthy", "long_steps", even_steps=True),
        Case("healthy", "evaluation"),
        Case("healthy", "one_checkpoint"),
        Case("healthy", "compilation"),
        Case("healthy", "small_mlp", even_steps=True, extra=True),
        Case("healthy", "numpy_net", even_steps=True, extra=True),
        Case("healthy", "jax_net", extra=True),
    )
}
