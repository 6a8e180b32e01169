"""The small training jobs that `opprofd demo` profiles."""

import contextlib
import importlib.util
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from opprofd.common.errors import OpprofdError


@contextlib.contextmanager
def training_job(environment: Mapping[str, str], say: Callable[[str], None]) -> Iterator[int]:
    """The PID of a job that has made its first step. It ends with the block, or with this process."""
    frameworks = ["torch"] * bool(importlib.util.find_spec("torch")) + ["numpy"]
    one_thread = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory(prefix="opprofd-demo-") as folder:
        for framework in frameworks:
            say(f"starting a small {framework} training job...")
            # Inside site-packages it would count as a library, and not as the user's code.
            script = shutil.copy(Path(__file__).with_name(f"{framework}_job.py"), Path(folder, "train.py"))
            with subprocess.Popen(
                [sys.executable, script],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**environment, **one_thread},
                start_new_session=True,
            ) as job:
                try:
                    if job.stdout and b"ready\n" in job.stdout:
                        yield job.pid
                        return
                finally:
                    job.kill()
    raise OpprofdError("the demo's job did not start", "its own error is above")
