import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.jobs import JOBS
from tests.support.needs import need_tool


@pytest.fixture(scope="session")
def open_folder():
    """A folder that other users can read, unlike pytest's own."""
    with tempfile.TemporaryDirectory(prefix="opprofd-native-") as name:
        Path(name).chmod(0o755)
        for script in ("harness.py", "native_hazards.py", "named_operators.py"):
            Path(shutil.copy(JOBS / script, name)).chmod(0o644)
        yield Path(name)


@pytest.fixture(scope="session")
def build(open_folder):
    """Compiles native_hazards.c, with its busy function under the given name."""

    def build(file_name, function="spin"):
        path = open_folder / file_name
        flags = ["-O2", "-shared", "-fPIC", f"-DSPIN={function}"]
        subprocess.run([need_tool("cc"), *flags, "-o", path, JOBS / "native_hazards.c"], check=True)
        path.chmod(0o755)
        return path

    return build


@pytest.fixture(scope="session")
def hazards(build):
    return build("libhazards.so")
