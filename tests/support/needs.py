"""What a test needs beyond the basics. Each skips with its reason, which in CI is a failure."""

import importlib.util
import os
import shutil
from pathlib import Path

import pytest


def need_root():
    if os.geteuid() != 0:
        pytest.skip("needs root")


def need_module(name):
    """For a job's packages, which the test process itself should not import."""
    if importlib.util.find_spec(name) is None:
        pytest.skip(f"needs {name}: pip install -e '.[matrix]'")


def need_tool(name):
    return shutil.which(name) or pytest.skip(f"needs {name} on PATH")


def need_python(version):
    """An interpreter with NumPy that any user can run, from the folder that .ci/run fills."""
    return _need_environment(f"python{version}")


def need_torch_python(version):
    """3.10 or 3.14, with PyTorch, Transformers and Lightning."""
    return _need_environment(f"torch{version}")


def need_cuda_python():
    """One with the CUDA wheel of PyTorch, for tests/simulated_gpu."""
    return _need_environment("torch-cuda")


def need_kubernetes():
    """The folder of kube-apiserver, etcd and kubectl."""
    return _need_environment("kubernetes", "kubectl").parent


def _need_environment(name, program="python"):
    path = Path(os.environ.get("OPPROFD_TEST_PYTHONS", "/nonexistent")) / name / "bin" / program
    return path if path.exists() else pytest.skip(f"needs $OPPROFD_TEST_PYTHONS/{name}/bin/{program}")


def need_gpu_traces():
    folder = Path(os.environ.get("OPPROFD_GPU_TRACES", "/nonexistent"))
    return folder if folder.is_dir() else pytest.skip("needs the public GPU traces in $OPPROFD_GPU_TRACES")
