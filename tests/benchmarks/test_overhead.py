"""The benchmark's arithmetic. Nothing here is timed."""

import math
import random
import subprocess
import sys

import pytest

from tests.benchmarks.overhead import estimates
from tests.benchmarks.overhead.costs import JobCosts
from tests.benchmarks.overhead.estimates import HOLDS, INCONCLUSIVE, MISSED, Interval
from tests.benchmarks.overhead.measurements import Measurements
from tests.benchmarks.overhead.table import markdown
from tests.support.jobs import JOBS

TRIALS = 600


def normal(rng, count, middle, spread):
    return [rng.gauss(middle, spread) for _ in range(count)]


def difference(rng):
    return estimates.mean(normal(rng, 4, 3, 2)).minus(estimates.mean(normal(rng, 12, 2, 1))).interval


def noisy_ratio(rng):
    sizes = normal(rng, 12, 100, 20)
    return estimates.ratio([(rng.gauss(1.2 * size, 10), rng.gauss(size, 10)) for size in sizes]).interval


@pytest.mark.parametrize(
    ("interval", "truth"),
    [
        (lambda rng: estimates.mean(normal(rng, 3, 0.01, 0.05)).interval, 0.01),
        (lambda rng: estimates.mean(normal(rng, 40, 1, 1)).times(-2).interval, -2),
        (difference, 1),
        (noisy_ratio, 1.2),
        (lambda rng: estimates.quantile([rng.expovariate(1) for _ in range(200)], 0.9), math.log(10)),
    ],
    ids=["few", "scaled", "difference", "ratio", "quantile"],
)
def test_intervals_hold_the_truth_19_times_in_20(interval, truth):
    rng = random.Random(0)
    covered = sum(low <= truth <= high for _, low, high in (interval(rng) for _ in range(TRIALS)))
    assert 0.92 < covered / TRIALS < 0.98


def test_too_little_data_decides_nothing():
    assert estimates.at_most(estimates.mean([0.0]).interval, 1) == INCONCLUSIVE
    assert estimates.at_most(estimates.mean([0.0]).plus(estimates.mean([0, 0.1])).interval, 1) == INCONCLUSIVE
    assert estimates.at_most(estimates.quantile([0.0] * 100, 0.99), 1) == INCONCLUSIVE


@pytest.mark.parametrize(
    ("judge", "bound", "low", "high", "verdict"),
    [
        (estimates.at_most, 1, 0, 1, HOLDS),
        (estimates.at_most, 1, 0, 1.1, INCONCLUSIVE),
        (estimates.at_most, 1, 1.1, 2, MISSED),
        (estimates.within_factor, 1.5, 0.7, 1.4, HOLDS),
        (estimates.within_factor, 1.5, 0.6, 1.0, INCONCLUSIVE),
        (estimates.within_factor, 1.5, 0.3, 0.6, MISSED),
        (estimates.within_factor, 1.5, 1.6, 2.0, MISSED),
        (estimates.no_slower, 1, -0.5, 0.5, HOLDS),
        (estimates.no_slower, 1, -5, 5, INCONCLUSIVE),
        (estimates.no_slower, 1, 0.1, 0.5, MISSED),
    ],
)
def test_verdicts(judge, bound, low, high, verdict):
    assert judge(Interval((low + high) / 2, low, high), bound) == verdict


def add_crossovers(measurements, slowdown, cpu_s=0):
    """One twin is 8% slower of its own, and the machine's speed drifts by a third."""
    rng = random.Random(1)
    for _ in range(6):
        sides = []
        for own in (1.08, 1 / 1.08):
            usual_ns = [2e7 * rng.uniform(1, 1.3) for _ in range(50)]
            on_ns = [each * own * (1 + slowdown) * rng.gauss(1, 0.01) for each in usual_ns]
            sides.append({"on_ns": on_ns, "off_ns": usual_ns, "cpu_s": cpu_s})
        measurements.add("slowdown", job="tiny", profiler="opprofd", sides=sides)


@pytest.mark.parametrize(("slowdown", "verdict"), [(0.004, HOLDS), (0.016, MISSED)])
def test_a_planted_slowdown_is_found(tmp_path, slowdown, verdict):
    measurements = Measurements([tmp_path / "run"])
    add_crossovers(measurements, slowdown)
    assert JobCosts(measurements, "tiny").slowdown("opprofd").value == pytest.approx(slowdown, abs=0.001)
    (row,) = markdown(measurements).splitlines()[2:]
    assert "tiny operators (600 pairs)" in row and f"| {verdict} |" in row


def test_what_both_twins_lose_to_a_busy_profiler_is_counted(tmp_path):
    measurements = Measurements([tmp_path / "run"])
    add_crossovers(measurements, 0, cpu_s=0.23)  # a tenth of a core
    measurements.add("neighbour", job="tiny", on_ns=[120], off_ns=[100])
    assert JobCosts(measurements, "tiny").slowdown("opprofd").value == pytest.approx(0.02, abs=0.002)


def test_runs_combine_even_if_one_was_killed_as_it_wrote(tmp_path):
    killed, other = tmp_path / "killed", tmp_path / "other"
    add_crossovers(Measurements([killed]), 0)
    killed.write_text(killed.read_text()[:-10])
    Measurements([killed]).add("failure", measuring="windows", job="tiny", cause="the job ended")
    add_crossovers(Measurements([other]), 0)
    command = [sys.executable, "-m", "tests.benchmarks", "--show", killed, other]
    table = subprocess.run(command, cwd=JOBS.parents[1], capture_output=True, text=True, check=True).stdout
    assert "(1100 pairs)" in table and "Not measured: windows, tiny: the job ended" in table
