"""Release a14cc4c keeps working for programs written against it, and what users stored with it opens whole.

`release/` holds what these tests saw when they ran the release's own code, and they ask that today's code gives
all of it and perhaps more. They use only public names and the command line, so no refactoring needs to touch them.
Edit a line there only to correct a wrong result. To list more of the release:

    mkdir /tmp/release && git archive a14cc4c | tar -xC /tmp/release
    PYTHONPATH=/tmp/release/daemon:/tmp/release/client:/tmp/release/protos OPPROFD_LIST_RELEASE=1 pytest tests/promises
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

HERE = Path(__file__).parent
OPPROFD = [sys.executable, "-m", "opprofd"]
SLEEPER = """
import ctypes, time
ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_ulong(-1))  # PR_SET_PTRACER, anyone
print(flush=True)
time.sleep(600)
"""


def lacking(released, found, place=""):
    """Where `found` differs from `released`, other than by having more keys."""
    if isinstance(released, dict) and isinstance(found, dict):
        for key, value in released.items():
            if key in found:
                yield from lacking(value, found[key], f"{place}/{key}")
            else:
                yield f"{place}/{key} is gone"
    elif isinstance(released, list) and isinstance(found, list):
        if len(released) != len(found):
            yield f"{place} had {len(released)} items, and has {len(found)}"
        for index, (before, now) in enumerate(zip(released, found, strict=False)):
            yield from lacking(before, now, f"{place}/{index}")
    elif found != (pytest.approx(released, rel=1e-9) if isinstance(released, float) else released):
        yield f"{place} was {released!r}, and is {found!r}"


def spelled(value, indent=""):
    """JSON with a line for each entry of the first two levels."""
    if not isinstance(value, dict | list) or not value or len(indent) == 2:
        return json.dumps(value, sort_keys=True)
    deeper = indent + " "
    if isinstance(value, list):
        return "[\n" + ",\n".join(deeper + spelled(item, deeper) for item in value) + f"\n{indent}]"
    lines = (f"{deeper}{json.dumps(key)}: {spelled(value[key], deeper)}" for key in sorted(value))
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


@pytest.fixture
def released():
    """`released(name, found)` is the release's list of that name."""

    def read(name, found):
        path = HERE / "release" / f"{name}.json"
        if os.environ.get("OPPROFD_LIST_RELEASE"):
            path.write_text(spelled(found) + "\n")
            pytest.skip(f"wrote {path.name}")
        return json.loads(path.read_text())

    return read


@pytest.fixture
def holds(released):
    def check(name, found):
        faults = list(lacking(released(name, found), found))
        assert not faults, f"against release/{name}.json:\n" + "\n".join(faults[:40])

    return check


@pytest.fixture
def cli(tmp_path):
    def run(*args, code=0, **variables):
        result = subprocess.run(
            [*OPPROFD, *map(str, args)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            cwd=tmp_path,
            env=os.environ | variables,
        )
        assert "Traceback" not in result.stderr and code in (None, result.returncode), (args, result.stderr)
        return result

    return run


@pytest.fixture
def start(tmp_path):
    """Starts a process, and ends it after the test."""

    def end(process):
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(30)
        process.kill()
        process.wait()
        process.stdout.close()

    with contextlib.ExitStack() as cleanup:

        def popen(*command, env=()):
            process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                text=True,
                cwd=tmp_path,
                env=os.environ | dict(env),
            )
            cleanup.callback(end, process)
            return process

        yield popen


@pytest.fixture
def job(start):
    """Starts a Python job, by default an idle one, and returns its PID once it has printed a line."""

    def pid(*args, script=("-c", SLEEPER), env=()):
        process = start(sys.executable, *script, *args, env=env)
        assert process.stdout.readline()
        return process.pid

    return pid


@pytest.fixture
def serve(start):
    with tempfile.TemporaryDirectory() as folder:  # short, as a socket's path must be

        def daemon(*args, listen=f"unix:{folder}/socket", env=()):
            process, said = start(*OPPROFD, "serve", "--listen", listen, *args, env=env), {}
            while "listening" not in said:
                words = process.stdout.readline().split()
                assert words, "the daemon ended"
                said[words[0]] = words[-1]
            return SimpleNamespace(address=said["listening"], metrics=said.get("metrics"))

        yield daemon
