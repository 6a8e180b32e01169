"""The rows that real jobs get."""

import shutil
import subprocess

import pytest

from opprofd.analysis.window.merge import merge_all
from tests.support.lines import sampled_lines
from tests.support.native import METHODS, Sampling
from tests.support.needs import need_module, need_python, need_tool

TWO_THREADS = {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "2"}
GC, GIL = "(garbage collection)", "(waiting for the GIL)"


def test_numpy_functions_are_named_though_it_is_imported_later(start_job):
    job = start_job("named_operators.py", "numpy", "late")
    with Sampling(job.pid) as sampling:
        sampling.collect()
        job.tell("import")
        names = "matmul", "dot", "exp", "add", "sort", "linalg.solve", "random.standard_normal"
        sampling.find(*(f"numpy.{name}" for name in names))
    job.finish()


@pytest.mark.parametrize("method", METHODS)
def test_blas_threads_and_their_huge_frames_belong_to_the_operator(start_job, method):
    job = start_job("named_operators.py", "double_matmul", env=TWO_THREADS)
    with Sampling(job.pid, method) as sampling:
        sampling.find("numpy.matmul")
        sampling.take(300)
        sampling.windows.clear()
        sampling.take(300)
    assert sampling.share("numpy.matmul") > 0.85 * (1 - sampling.share("(BLAS spin)"))
    job.finish()


def test_openmp_workers_follow_the_main_thread(start_job):
    job = start_job("named_operators.py", "torch", env={**TWO_THREADS, "OMP_WAIT_POLICY": "active"})
    with Sampling(job.pid) as sampling:
        sampling.find("aten::mm", "aten::tanh", "aten::item", "(python)", "(OpenMP spin)")
        sampling.take(1000)
    rows = {row.name: row for row in merge_all(sampling.windows).native.operators}
    assert rows["aten::matmul"].total_ns > rows["aten::mm"].self_ns / 2 > rows["aten::matmul"].self_ns
    assert sum(row.samples for row in rows.values()) == sampling.samples
    assert sampling.share("(thread pool)") + sampling.share("(in libtorch_cpu)") < 0.1
    helped = [(row, stack) for row, stack in sampled_lines(sampling.windows) if row.name == "aten::mm"]
    assert {row.tid for row, stack in helped if stack} == {job.pid, 0}
    job.finish()


@pytest.mark.external
def test_a_compiled_kernel_is_named_by_its_file(start_job, tmp_path):
    need_tool("g++")
    job = start_job("named_operators.py", "compiled", env={"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)})
    with Sampling(job.pid) as sampling:
        sampling.take(200)
    ((name, _),) = sampling.self_ns.most_common(1)
    assert list(tmp_path.rglob(name.removeprefix("inductor::") + "*.so")), sampling.self_ns
    (file,) = {stack[-1].file for row, stack in sampled_lines(sampling.windows) if row.name == name and stack}
    assert file.startswith(str(tmp_path))  # the generated wrapper
    job.finish()


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("module", "work", "names"),
    [
        ("paddle", "paddle_static", ["matmul", "matmul_grad", "conv2d", "add", "pool2d", "adam_"]),
        ("jax", "jax", ["xla::fusion", "xla::sort", "xla::convolution"]),
    ],
)
def test_threads_that_python_cannot_see_are_named(start_job, module, work, names):
    need_module(module)
    job = start_job("named_operators.py", work, env={"JAX_PLATFORMS": "cpu"})
    with Sampling(job.pid) as sampling:
        sampling.find(*names)
    job.finish()


@pytest.fixture(params=["3.8", "3.11", "3.14"])
def stripped_python(request, tmp_path):
    python = need_python(request.param).resolve()
    (tmp_path / "bin").mkdir()
    (tmp_path / "lib").symlink_to(python.parent.parent / "lib")
    subprocess.run([need_tool("strip"), copy := shutil.copy(python, tmp_path / "bin")], check=True)
    return copy


@pytest.mark.matrix
def test_a_stripped_interpreter_shows_automatic_collections(start_job, stripped_python):
    job = start_job("named_operators.py", "automatic_garbage", python=stripped_python)
    with Sampling(job.pid) as sampling:
        sampling.take(300)
    assert sampling.share(GC) > 0.1 and sampling.share("(python)") > 0.03
    job.finish()


def test_collection_is_told_from_other_python_work(start_job):
    job = start_job("named_operators.py", "garbage")
    with Sampling(job.pid) as sampling:
        sampling.take(200)
    assert sampling.share(GC) > 0.8
    job.finish()


def test_contention_for_the_gil_shows(start_job):
    job = start_job("named_operators.py", "gil")
    with Sampling(job.pid) as sampling:
        sampling.find(GIL, "(python)")
    assert not sampling.self_ns[GC]
    job.finish()
