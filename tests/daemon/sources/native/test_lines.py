"""One sample names an operator and its line."""

import sys

import pytest

from tests.support.lines import VERSIONS, score
from tests.support.native import METHODS, Sampling, need_method
from tests.support.needs import need_python

PYTHONS = [None, *(pytest.param(version, marks=pytest.mark.matrix) for version in VERSIONS)]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("version", PYTHONS)
def test_nearly_every_operator_sample_has_its_own_line(start_job, version, method):
    need_method(method)
    job = start_job("marked_lines.py", 20_000, python=need_python(version) if version else sys.executable)
    with Sampling(job.pid, method) as sampling:
        sampling.take(250)
        learning = len(sampling.windows)
        sampling.take(300)
    job.finish()
    learned, all_along = score(sampling.windows[learning:]), score(sampling.windows)
    assert learned["right"] >= 0.9 * learned.total() > 100
    assert all_along["wrong"] < 0.01 * all_along.total()
