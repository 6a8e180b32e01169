"""Two ranks of DDP on simulated GPUs: healthy, with a slow GPU, over a slow network, and hung."""

import random

import pytest

from opprofd.analysis.exports import export
from opprofd.analysis.exports.html.data import page_data
from opprofd.analysis.findings import diagnose
from opprofd.analysis.loading import load
from opprofd.protos.v1.window_pb2 import Window
from tests.simulated_gpu.machine import Machine
from tests.support.browser import Browser
from tests.support.export_profiles import profile_of
from tests.support.made_windows import record
from tests.support.page_model import Model, differences, random_selection
from tests.support.watching import Watch

pytestmark = pytest.mark.matrix
NETWORK_RATE = 4e9


def findings(windows):
    """Any job may be told truly that its host was busy."""
    return [finding for finding in diagnose(windows).findings if finding.kind != "cpu_contention"]


def untraced(windows):
    copies = [Window.FromString(window.SerializeToString()) for window in windows]
    for window in copies:
        window.ClearField("traced")
        window.ClearField("group_series")
    return copies


def traced_run(folder, **options):
    with Machine(**options) as machine:
        job = machine.start("ddp.py", ranks=2)
        with Watch(job.pid, folder / "run.opprof", "--trace", env=machine.env) as watch:
            windows = watch.until_traced(ranks=2)
        return windows, [machine.truth(pid, *job.step_ends()[1:3]) for pid in job.pids]


@pytest.fixture(scope="module")
def healthy_then_hung(tmp_path_factory):
    """Rank 1 also has a context on rank 0's GPU, which is busy while rank 1 loops in Python."""
    with Machine(speeds=[1, 1]) as machine:
        job = machine.start("ddp.py", "--busy-hang", "--stray-context", ranks=2)
        path = tmp_path_factory.mktemp("ddp") / "run.opprof"
        with Watch(job.pid, path, "--trace", env=machine.env) as watch:
            healthy = watch.until_traced(ranks=2)
            job.tell("hang")
            return healthy, watch.until_hung()


def test_healthy_ranks_get_no_finding(healthy_then_hung):
    healthy, _ = healthy_then_hung
    assert not findings(healthy) and not findings(untraced(healthy))


def test_a_hang_is_of_the_rank_that_loops_and_not_of_the_one_that_spins_for_it(healthy_then_hung):
    _, hung = healthy_then_hung
    for first, *_ in findings(hung), findings(untraced(hung)):
        assert (first.kind, first.rank, first.function) == ("hang", 1, "get_stuck")
        assert "rank 0 waits for it" in first.message
    recorder = next(text for text in findings(hung)[0].evidence if text.startswith("flight recorder"))
    assert "rank 0 entered nccl:all_reduce" in recorder and "rank 1 never entered it" in recorder


def test_a_hang_is_found_though_no_gpu_is_known_to_be_the_jobs(tmp_path):
    with Machine(speeds=[1, 1], matched_pids=False) as machine:
        job = machine.start("ddp.py", ranks=2)
        job.tell("hang")
        with Watch(job.pid, tmp_path / "run.opprof", env=machine.env) as watch:
            first, *_ = findings(watch.until_hung())
    assert (first.kind, first.rank, first.function) == ("hang", 1, "get_stuck")
    assert "rank 0 waits for it" in first.message


@pytest.fixture(scope="module")
def half_speed(tmp_path_factory):
    return traced_run(tmp_path_factory.mktemp("ddp"), speeds=[1, 0.5])[0]


def test_a_gpu_at_half_speed_makes_its_rank_the_straggler(half_speed):
    windows = half_speed
    (first,) = findings(windows)
    assert (first.kind, first.rank) == ("straggler", 1)
    assert "GPU takes 2.0 times as long for the same calls and shapes" in first.message
    (first,) = findings(untraced(windows))
    assert (first.kind, first.rank) == ("straggler", 1) and "--trace" in first.advice


@pytest.mark.external
def test_the_page_has_the_report_s_figures_and_finds_the_slow_gpu(half_speed, tmp_path):
    record(tmp_path / "run.opprof", half_speed)
    browser, rng = Browser(), random.Random(0)
    try:
        model = Model(browser)
        (job,) = model.open(page_data(load([tmp_path / "run.opprof"])))
        whole, *narrowed = (
            model.view(**one) for one in [{}, *(random_selection(rng, job) for _ in range(4))]
        )
    finally:
        browser.driver.quit()
    assert (whole["slowest"]["id"], whole["shown"]["id"]) == ("1", "1")
    assert whole["communication"]["exposed_ms"] > 0 and "kernels" in [
        table["id"] for table in whole["tables"]
    ]
    assert "traced" in [mark["kind"] for mark in job["marks"]]
    assert not [pair for view in (whole, *narrowed) for pair in differences(view)]


@pytest.mark.external
def test_the_page_has_the_gpu_its_kernels_and_the_slow_rank_in_sight(half_speed, tmp_path):
    export(profile_of(half_speed), tmp_path / "run.html")
    page = Browser()
    try:
        page.open((tmp_path / "run.html").as_uri())
        assert page.texts("#step [data-key='Slowest rank'] button") == ["rank 1"]
        assert "of communication" in page.one("#step [data-key='Exposed communication']").text
        assert page.one("#bar-gpu .step-name").text.endswith("rank 1")
        assert page.texts(".behind")[0].startswith("rank 1 is behind")
        assert "aten::mm" in page.one("section#kernels").text and page.all(".mark.traced i")
        assert "exposed" in page.one("section[id^=communication-]").text.lower()
        page.one("#bar-gpu .parts [data-key=activity-compute]").click()
        assert {"aten::mm", "(Linear)", "common.py:28"} <= set(page.one(".inside").text.split())
        assert page.errors() == []
    finally:
        page.driver.quit()


def test_a_slow_network_is_communication_and_no_ranks_fault(tmp_path):
    windows, steps = traced_run(tmp_path, speeds=[1, 1], network_rate=NETWORK_RATE)
    (first,) = findings(windows)
    assert first.kind == "communication" and "on every rank; nccl:all_reduce moves" in first.message
    assert first.step_ms == pytest.approx(min(step.exposed_communication_ms for step in steps), rel=0.15)
    for window in filter(lambda window: window.traced.collectives, windows):
        row = max(window.traced.collectives, key=lambda row: row.gpu_ns)
        assert 1e9 * row.transfer_bytes / row.quickest_ns == pytest.approx(NETWORK_RATE, rel=0.05)
    assert diagnose(untraced(windows)).limit.may_be_communication
