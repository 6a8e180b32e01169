"""The kinds that claim rows of the host's time, and what holds for any claim, on scripted windows."""

import random

import pytest

from opprofd.analysis.breakdown import breakdown_of
from opprofd.analysis.findings import diagnose, verdict
from opprofd.analysis.findings.claims import Claim, granted
from opprofd.analysis.findings.evidence.process_stats import JobStats
from opprofd.analysis.findings.patience import has_seen_enough
from opprofd.analysis.window.merge import merge_all
from opprofd.analysis.window.stacks import Frame
from opprofd.common.units import SECOND
from opprofd.protos.v1.common_pb2 import ROLE_WORKER
from opprofd.protos.v1.verdict_pb2 import OUTCOME_CANNOT_TELL, OUTCOME_NO_BOTTLENECK
from tests.support.scripted_loops import (
    Piece,
    backward,
    crowded,
    forward,
    healthy,
    library,
    loading,
    optimizer,
    own,
    plain,
    sample,
    saving,
    steps,
    together,
    waiting_for_workers,
)

BEFORE, AFTER = 5, 15


def calling(file, function, operator="(python)", line=AFTER, caller="extra"):
    stack = plain(0, function=caller, line=line).stack
    return Piece(150, (*stack, library(file, function)), operator)


def standard(file, function, operator="(python)", line=AFTER):
    return Piece(
        150, (*plain(0, line=line).stack, Frame(function, f"/env/lib/python3.12/{file}", 1)), operator
    )


def findings(*pieces, **options):
    return diagnose(sample([*pieces, *healthy(100)], 12, hz=50, **options)).findings


def worker(operator, idle_ms=0, pid=200, at=None):
    loop = library("torch/utils/data/_utils/worker.py", "_worker_loop")
    script = [
        Piece(100, (loop, at or own("decode", 70)), operator),
        Piece(idle_ms, (loop, library("queue.py", "get"))),
    ]
    windows = sample(script, 12, pid=pid, role=ROLE_WORKER)
    for window in windows:
        window.process.parent_pid = 100
    return windows


ACCOUNTS = {
    "json": (standard("json/__init__.py", "dumps"), "python_overhead", "calls of json.dumps"),
    "logging": (standard("logging/__init__.py", "debug"), "python_overhead", "Log less"),
    "a program": (standard("subprocess.py", "run", None), "python_overhead", "subprocess.run"),
    "a lock": (standard("threading.py", "wait", None), "python_overhead", "waiting for a lock"),
    "a sleep": (plain(150), "python_overhead", "sleeping in extra"),
    "NumPy": (plain(150, "numpy.argsort"), "python_overhead", "numpy.argsort in extra"),
    "pandas": (calling("pandas/core/frame.py", "merge", "(in join)"), "python_overhead", "pandas.merge"),
    "a printed tensor": (
        calling("torch/_tensor_str.py", "_str", "aten::select"),
        "python_overhead",
        "into text",
    ),
    "PIL after the model": (calling("PIL/Image.py", "save", "(in _imaging)"), "python_overhead", "PIL.save"),
    "PIL before it": (calling("PIL/Image.py", "resize", "(in _imaging)", BEFORE), "data_loading", "worker"),
    "a collator": (plain(150, "(python)", "collate", BEFORE), "data_loading", "loading data in collate"),
    "other Python before it": (plain(150, "(python)", line=BEFORE), "python_overhead", "plain Python"),
    "a program before it": (
        standard("subprocess.py", "run", None, BEFORE),
        "python_overhead",
        "calls of subprocess.run",
    ),
    "a metric": (
        calling("torchmetrics/metric.py", "compute", "aten::sort"),
        "python_overhead",
        "now and then",
    ),
    "torch.load after it": (calling("torch/serialization.py", "load"), "python_overhead", "Load this once"),
    "a target network": (
        calling("torch/nn/modules/module.py", "load_state_dict", "aten::copy_"),
        "python_overhead",
        "calls of torch.load_state_dict",
    ),
    "a new layer": (
        calling("torch/nn/modules/linear.py", "__init__", "aten::uniform_"),
        "python_overhead",
        "Build",
    ),
    "JAX without jit": (
        calling("optax/_src/transform.py", "update_fn"),
        "small_operators",
        "outside jax.jit",
    ),
    "torch.load": (calling("torch/serialization.py", "load", line=BEFORE), "data_loading", "loading data"),
}


@pytest.mark.parametrize("name", ACCOUNTS)
def test_time_beside_the_model_is_called_what_it_is(name):
    piece, kind, words = ACCOUNTS[name]
    (finding,) = findings(piece)
    assert (finding.kind, finding.line) == (kind, 90)
    assert words in f"{finding.message} {finding.advice}"
    assert ("whole arrays" in finding.advice) == (words == "plain Python")


def test_a_model_that_is_written_as_functions_is_no_loader():
    assert not findings(plain(150, "aten::mm", "transform_batch", BEFORE))


def test_compiled_code_is_the_work_itself_where_there_is_no_model():
    assert not diagnose(sample([plain(100, "numpy.matmul"), plain(50, "(in _tree)")], 12)).findings


def test_a_small_model_is_no_flood_unless_it_makes_far_more_calls_than_its_optimizer():
    def step(model_ms):
        model = [forward(model_ms), forward(model_ms)._replace(operator="(python)")]
        update = Piece(20, (own("main", 13), library("torch/optim/sgd.py", "step")), "(python)")
        return [finding.kind for finding in findings(*model, update)]

    assert (step(40), step(400)) == ([], ["small_operators"])


def test_a_deep_model_of_tiny_layers_is_no_loop():
    layers = [
        Piece(10, (*forward(0).stack[:-1], own("forward", line)), "aten::view") for line in range(40, 60)
    ]
    assert not findings(*layers, Piece(20, optimizer(0).stack, "(python)"))


def test_a_few_tiny_operators_do_not_claim_the_whole_backward_pass():
    few = plain(20, "aten::select")
    calls = backward(200)._replace(operator="(python)")
    assert not findings(few, forward(300), backward(300), calls)


@pytest.mark.parametrize("operator", ["aten::view", "aten::addmm"], ids=["tiny operators", "a long graph"])
def test_the_python_of_a_gradient_hook_is_no_part_of_another_finding_on_the_backward_pass(operator):
    hook = Piece(450, (*backward(0).stack, own("inspect", 95)), "(python)")
    script = [forward(10)._replace(operator=operator), backward(10), hook]
    (finding,) = diagnose(sample(script, 24, hz=200)).findings
    assert (finding.kind, finding.function) == ("python_overhead", "inspect")
    assert finding.share == pytest.approx(450 / 470, abs=0.03)


def test_a_quick_jitted_step_is_no_flood():
    def kinds(ms):
        script = [plain(ms, "(in libjax_common)"), backward(0)]
        windows = sample(script, 12, hz=50)
        for window in windows:
            window.native.packages.add(name="(in libjax_common)", package="jaxlib")
        return [finding.kind for finding in diagnose(windows).findings]

    assert (kinds(1), kinds(20)) == ([], ["small_operators"])


def test_a_jitted_call_that_sleeps_is_no_wait_of_the_users():
    def kinds(framework):
        windows = sample([plain(100), backward(0)], 12, without=["native"])
        for window in windows:
            window.process.framework = framework
            for wait in window.waits:
                wait.kind = "lock"
        return [finding.kind for finding in diagnose(windows).findings]

    assert (kinds("jax"), kinds("torch")) == ([], ["python_overhead"])


def test_two_libraries_that_one_loop_calls_have_a_finding_each():
    dumps = Piece(
        200, (own("main", 20), Frame("dumps", "/env/lib/python3.12/json/__init__.py", 1)), "(python)"
    )
    found = findings(dumps, Piece(100, (own("main", 21), library("copy.py", "deepcopy")), "(python)"))
    assert [(one.line, one.share) for one in found] == [
        (20, pytest.approx(0.5, abs=0.05)),
        (21, pytest.approx(0.25, abs=0.05)),
    ]


def test_two_libraries_at_one_line_add_up():
    calls = library("copy.py", "deepcopy"), library("torch/nn/modules/module.py", "load_state_dict")
    (finding,) = findings(*(Piece(38, (own("main", 20), call), "aten::copy_") for call in calls))
    assert (finding.line, finding.share) == (20, pytest.approx(0.43, abs=0.05))


def test_small_costs_are_told_only_if_they_add_up_to_most_of_the_time():
    assert not findings(plain(30, "(python)"))
    assert len(findings(*(plain(60, "(python)", name) for name in ("one", "two", "three")))) == 3


def test_a_trainers_branch_that_never_reaches_the_model_is_no_part_of_it():
    def in_trainer(piece, *frames):
        return piece._replace(stack=(own("main", 9), library("transformers/trainer.py", "train"), *frames))

    model = [in_trainer(piece, *piece.stack[1:]) for piece in healthy(100)]
    counting = in_trainer(plain(150, "(python)"), library("transformers/trainer.py", "floating_point_ops"))
    (finding,) = diagnose(sample([counting, *model], 12, hz=50)).findings
    assert "calls of transformers.floating_point_ops" in finding.message


def test_a_hook_that_holds_the_forward_pass_may_hold_other_work_too():
    hook = own("main", 9), library("lightning/pytorch/strategies/strategy.py", "training_step")
    (finding,) = findings(Piece(150, (*hook, own("training_step", 50)), "(in cv2)"))
    assert (finding.kind, finding.function) == ("python_overhead", "training_step")


def in_loader(ms, file, function, operator="(python)", *more):
    return Piece(ms, (*loading(0).stack[:-1], *more, library(file, function)), operator)


RECEIVING = library("multiprocessing/queues.py", "get")
LOADERS = {
    "Keep one iterator": in_loader(150, "torch/utils/data/sampler.py", "__iter__"),
    "whole batch of indices": in_loader(150, "torch/utils/data/dataset.py", "__getitem__", "aten::select"),
    "a few large tensors": in_loader(
        150, "torch/multiprocessing/reductions.py", "rebuild", "(python)", RECEIVING
    ),
}


@pytest.mark.parametrize("advice", LOADERS)
def test_a_loaders_own_costs_get_their_own_advice(advice):
    (finding,) = findings(LOADERS[advice])
    assert finding.kind == "data_loading" and advice in finding.advice and "num_workers" not in finding.advice


def test_indexing_tensors_is_a_usual_part_of_a_small_step():
    assert findings(loading(60)) and not findings(LOADERS["whole batch of indices"]._replace(ms=60))


def test_a_worker_that_runs_only_libraries_is_described_by_their_function():
    trainer = sample([waiting_for_workers(200), *healthy(50)], 12)
    blurs = worker(
        "(in _imaging)", at=library("torchvision/transforms/transforms.py", "GaussianBlur.forward")
    )
    (finding,) = diagnose(together(trainer, blurs)).findings
    assert "GaussianBlur.forward" in finding.message and finding.function == "main" and finding.advice


def test_a_server_that_waits_for_requests_is_not_starved_of_data():
    queued = Piece(200, (own("main", 5), library("queue.py", "get"), library("threading.py", "wait")))
    assert diagnose(sample([queued, forward(50)], 12, hz=50)).outcome == OUTCOME_NO_BOTTLENECK
    assert findings(queued)[0].kind == "data_loading"


def test_one_long_episode_leaves_it_unsure_and_a_second_settles_it():
    cycle = [*steps(healthy(100), 4.5), plain(7000, "(python)")]
    once, often = (diagnose(sample(cycle, seconds, hz=50)) for seconds in (12, 36))
    assert once.outcome == OUTCOME_CANNOT_TELL and "extra" in once.headline
    assert often.findings[0].function == "extra"


@pytest.mark.parametrize("seed", range(30))
def test_no_row_is_claimed_twice(seed):
    chance = random.Random(seed)
    faults = [piece for piece, *_ in ACCOUNTS.values()] + list(LOADERS.values())
    faults += [saving(1), waiting_for_workers(1), plain(1, "(garbage collection)"), plain(1, "aten::select")]
    script = [fault._replace(ms=chance.uniform(100, 300)) for fault in chance.sample(faults, 2)] + healthy(30)
    trainer = crowded(sample(script, 12, seed=seed), chance.choice([0, 0.5]), cores=1)
    job = JobStats(together(trainer, crowded(worker("(python)", chance.choice([0, 100])), 0.5, cores=1)))
    (one,) = job.trainers

    def greedy(trainer, left, job):
        return Claim("anything", trainer.rows, "anything", least=0, steady=False)

    claims = list(granted([*verdict._row_kinds(one), greedy, greedy], one, job))
    assert claims[0].kind != "anything"
    for row, share in one.rows.shares.items():
        assert sum(claim.rows.shares.get(row, 0) for claim in claims) == pytest.approx(share)


@pytest.mark.parametrize("seed", range(20))
def test_a_finding_has_the_share_of_its_own_rows(seed):
    chance = random.Random(seed)
    faults = [loading(1), saving(1), plain(1, "(garbage collection)", "tidy"), plain(1, "(python)")]
    script = [fault._replace(ms=chance.uniform(50, 300)) for fault in chance.sample(faults, 2)] + healthy(60)
    windows = crowded(sample(script, 12, seed=seed, hz=50), chance.choice([0, 0.6]))
    rows, found = breakdown_of(merge_all(windows)), diagnose(windows).findings
    assert found and sum(finding.share for finding in found) <= 1
    for finding in found:
        own_rows = [row for row in rows if (row.frame.function if row.frame else "") == finding.function]
        assert finding.share == pytest.approx(sum(row.share for row in own_rows), abs=0.002)
        assert finding.step_ms == pytest.approx(finding.share * sum(piece.ms for piece in script), rel=0.05)


def test_a_busy_host_comes_after_the_cause_and_has_no_line():
    cause, contention = diagnose(crowded(sample([loading(100), *healthy(100)], 12, hz=50), 0.8)).findings
    assert (cause.kind, cause.function, cause.share) == (
        "data_loading",
        "decode",
        pytest.approx(0.1, abs=0.02),
    )
    assert (contention.kind, contention.file, contention.share) == ("cpu_contention", "", pytest.approx(0.8))
    assert "other processes" in contention.message and "OMP_NUM_THREADS" not in contention.advice


def test_workers_are_blamed_only_for_the_cores_that_they_got():
    def first(idle_ms):
        trainer = crowded(sample(healthy(100), 12), 0.5, cores=1)
        return diagnose(together(trainer, crowded(worker("(python)", idle_ms), 0.5, cores=1))).findings[0]

    busy, idle = first(0), first(2000)
    assert (busy.kind, busy.function, busy.share) == ("data_loading", "decode", pytest.approx(0.5))
    assert (idle.kind, idle.pid) == ("cpu_contention", 100) and "other processes" in idle.message


@pytest.mark.parametrize(("idle_ms", "function"), [(0, "decode"), (2000, "main")])
def test_the_wait_for_a_hand_over_is_for_a_worker_that_is_kept_busy(idle_ms, function):
    asks = LOADERS["a few large tensors"]._replace(operator=None)
    asks = asks._replace(stack=(*asks.stack, library("multiprocessing/connection.py", "_recv")))
    trainer = sample([asks, *healthy(100)], 12, hz=50)
    (finding,) = diagnose(together(trainer, worker("(python)", idle_ms))).findings
    assert (finding.kind, finding.function) == ("data_loading", function)


def test_slow_hand_overs_on_a_busy_host_do_not_hide_costly_workers():
    trainer = crowded(sample([LOADERS["a few large tensors"]._replace(ms=25), *healthy(100)], 12), 0.9)
    helpers = (crowded(worker("(in _imaging)", pid=pid), 0.9) for pid in (200, 201))
    cause, contention = diagnose(together(trainer, *helpers)).findings
    assert (cause.function, contention.kind) == ("decode", "cpu_contention")
    assert cause.share == pytest.approx(0.9 * 0.2 / 1.9, abs=0.01)


def test_a_third_whose_waits_have_no_line_is_like_the_others():
    windows = sample([plain(150), *healthy(100)], 12, hz=50)
    for window in windows[2:4]:
        window.stack_table.stacks.add()
        for wait in window.waits:
            wait.stack = len(window.stack_table.stacks) - 1
    assert diagnose(windows).findings[0].function == "extra"


def test_too_many_threads_are_told_from_a_busy_host():
    windows = crowded(sample(healthy(100), 12), 0.75, cores=1)
    for window in windows:
        window.host_figures.user_cpu_ns = window.duration_ns
        for tid in (101, 102, 103):
            window.host_figures.threads.add(tid=tid, cpu_ns=SECOND // 2, run_queue_ns=3 * SECOND // 2)
    (finding,) = diagnose(windows).findings
    assert "more busy threads" in finding.message and "OMP_NUM_THREADS" in finding.advice


def test_threads_that_take_turns_are_not_too_many():
    windows = crowded(sample(healthy(100), 12), 0.5, cores=2)
    for window in windows:
        for tid in (101, 102):
            window.host_figures.threads.add(tid=tid, cpu_ns=SECOND // 3, run_queue_ns=SECOND // 3)
    (finding,) = diagnose(windows).findings
    assert "more busy threads" not in finding.message and "OMP_NUM_THREADS" not in finding.advice


@pytest.mark.parametrize(
    ("operator", "cores", "advice"),
    [("(python)", 16, "Add workers"), ("(python)", 2, "would not help"), (None, 1, "overlap their waits")],
)
def test_more_workers_are_advised_only_where_they_help(operator, cores, advice):
    trainer = crowded(sample([waiting_for_workers(200), *healthy(50)], 12), 0, cores)
    (finding,) = diagnose(together(trainer, worker(operator))).findings
    assert advice in finding.advice


def test_workers_are_not_advised_to_a_job_that_has_them():
    trainer = sample([loading(150), *healthy(100)], 12)
    assert "num_workers" in diagnose(trainer).findings[0].advice
    assert "num_workers" not in diagnose(together(trainer, worker("(python)", 2000))).findings[0].advice


@pytest.mark.parametrize(("our_ms", "busy"), [(4500, 0), (9000, 0), (9000, 0.7)])
def test_our_own_cost_hides_no_finding(our_ms, busy):
    ours = Piece(
        our_ms, (own("main", 13), Frame("export", "<memory>/opprofd/agent/tracing/session.py", 1)), "(python)"
    )
    step = [loading(100), *healthy(100)]
    windows = crowded(sample([*steps(step, 3.8), ours], 12, then=step, hz=50), busy)
    assert [one.kind for one in diagnose(windows).findings] == [
        "data_loading",
        *["cpu_contention"] * (busy > 0),
    ]


def test_every_verdict_says_where_the_time_goes():
    fine, slow = (diagnose(sample([*more, *healthy(100)], 12, hz=50)) for more in ([], [loading(150)]))
    assert fine.outcome == OUTCOME_NO_BOTTLENECK and fine.summary in fine.headline
    assert all(words in fine.summary for words in ("backward", "aten::mm", "train.py:12"))
    assert all(words in slow.summary for words in ("data", "aten::mm", "train.py:70"))


def failing(windows, source="native"):
    for window in windows:
        del window.sources[:]
        window.sources.add(name=source, samples=75, failed=25)
    return windows


@pytest.mark.parametrize("source", ["python", "native"])
@pytest.mark.parametrize("more", [[], [plain(70, "aten::select")]], ids=["healthy", "a slight fault"])
@pytest.mark.parametrize("busy", [0, 0.6])
def test_too_many_failed_samples_make_it_unsure(source, more, busy):
    found = diagnose(failing(crowded(sample([*more, *healthy(100)], 12, hz=50), busy), source))
    assert found.outcome == OUTCOME_CANNOT_TELL and "failed" in found.headline and found.summary


def test_a_fault_that_failed_samples_could_not_outweigh_is_still_told():
    (found,) = diagnose(failing(sample([loading(900), *healthy(100)], 12))).findings
    assert found.kind == "data_loading" and "33% of the samples failed" in found.evidence[-1]


def test_failed_samples_may_be_the_real_work_of_a_line_that_looks_like_overhead():
    windows = sample([forward(500), forward(450)._replace(operator="(python)")], 12, hz=50)
    assert [finding.kind for finding in diagnose(windows).findings] == ["small_operators"]
    assert diagnose(failing(windows)).outcome == OUTCOME_CANNOT_TELL


def test_a_busy_host_hides_no_doubt():
    found = diagnose(crowded(sample([saving(10**9)], 12), 0.6))
    assert found.outcome == OUTCOME_CANNOT_TELL and found.findings[0].kind == "cpu_contention"
    (finding,) = diagnose(crowded(sample(healthy(100), 12, without=["python"]), 0.6)).findings
    assert "cannot tell, because no Python stacks" in finding.evidence[-1]


@pytest.mark.parametrize(
    ("script", "seconds"),
    [([loading(200), *healthy(50)], 6), (healthy(100), 12), (healthy(5000), 26), ([plain(10**9)], 12)],
    ids=["a plain fault", "healthy", "long steps", "hung"],
)
def test_it_watches_until_it_is_sure(script, seconds):
    windows = sample(script, 44, hz=50)
    enough = (2 * n for n in range(1, len(windows)) if has_seen_enough(windows[:n], 2 * n * SECOND))
    assert next(enough) == pytest.approx(seconds, abs=0.1 * seconds)


def test_it_does_not_stop_early_for_a_fault_that_one_window_made_plain():
    windows = sample(steps([loading(40), *healthy(60)], 4), 6, then=[loading(95), *healthy(5)], hz=50)
    assert diagnose(windows).findings[0].share > 0.5 and not has_seen_enough(windows, 6 * SECOND)
