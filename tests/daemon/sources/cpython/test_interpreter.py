"""The reader of frames, against what real interpreters say of themselves."""

import dataclasses
import json
import random
import shutil
import subprocess
import sys
from bisect import bisect_right
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from opprofd.common.errors import NotFoundError, OpprofdError
from opprofd.daemon.sources.cpython import Interpreter, layouts, line_tables
from opprofd.daemon.sources.python.snapshot import take_snapshot
from opprofd.daemon.targets.target import Target
from tests.support.jobs import JOBS, wait_until
from tests.support.needs import need_python, need_root, need_tool

VERSIONS = [
    pytest.param(version, marks=pytest.mark.matrix, id=f"3.{version[1]}") for version in layouts.LAYOUTS
]
WITH_OURS = [pytest.param(sys.version_info[:2], id="ours"), *VERSIONS]
SCRIPT = "described_frames.py"


@pytest.fixture
def python(request, version):
    return sys.executable if "ours" in request.node.name else need_python(f"3.{version[1]}")


def describe(interpreter, frame):
    code = frame.code
    return {
        "address": code.address,
        "function": code.function,
        "file": code.file,
        "first_line": code.first_line,
        "line": code.line_at(frame.offset),
        "size": len(interpreter.bytecode(code)),
        "names": interpreter.names(code),
        "variables": interpreter.variables(code),
    }


def await_parked_frames(job, interpreter, pid):
    """Checks them against the job's own account, which lacks the frame under a specialised call of a class."""
    (tid,) = {thread.id for thread in psutil.Process(pid).threads()} - {pid}
    threads = interpreter.threads()
    assert set(threads) == {pid, tid}

    def read():
        frames = interpreter.frames(threads[tid])
        return frames if frames and frames[-1].code.function.endswith("park") else None

    frames = wait_until(read, "the thread to park")
    described = [describe(interpreter, frame) for frame in frames if frame.code.file != "__init__"]
    assert described == json.loads((job.folder / "frames").read_text())
    return frames


@pytest.mark.parametrize("version", WITH_OURS)
def test_frames_and_code_are_what_the_job_and_py_spy_say(start_job, version, python):
    job = start_job(SCRIPT, "parked", python=python)
    target = Target(job.pid)
    with closing(Interpreter(target)) as interpreter:
        assert interpreter.version == version
        frames = await_parked_frames(job, interpreter, job.pid)
        stack = tuple(frame.code.frame_at(frame.offset) for frame in frames)
        assert stack in [thread.stack for thread in take_snapshot(target)]

        is_inlined = version >= (3, 11)
        entries = [frame.is_entry for frame in frames if frame.code.function in ("训练", "batches")]
        assert entries[1:] == [*[not is_inlined] * 100, True]
        for frame in frames:
            code = frame.code
            assert interpreter.code(code.address) is interpreter.code_of_frame(frame.address) is code
            assert interpreter.code_around(code.start + frame.offset) is (code if is_inlined else None)
        assert interpreter.code_around(frames[0].code.start - 2) is None
        (mapping,) = [
            each
            for each in psutil.Process(job.pid).memory_maps(grouped=False)
            if interpreter.eval_loop.start in range(*(int(edge, 16) for edge in each.addr.split("-")))
        ]
        assert "x" in mapping.perms and "python" in mapping.path and len(interpreter.eval_loop) > 10_000
    job.finish()


@pytest.mark.parametrize("version", VERSIONS)
def test_the_offsets_are_those_of_the_headers(start_job, version, python, tmp_path):
    headers = python.parent.parent / "include" / f"python3.{version[1]}"
    source = Path(__file__).with_name("layouts.c")
    subprocess.run([need_tool("cc"), "-w", "-I", headers, source, "-o", tmp_path / "layouts"], check=True)
    lines = subprocess.check_output([tmp_path / "layouts"], text=True).splitlines()
    expected = {name: int(offset) for name, offset in map(str.split, lines)}
    job = start_job(SCRIPT, "parked", python=python)
    with closing(Interpreter(Target(job.pid))) as interpreter:
        layout = layouts.read_layout(interpreter.memory, version, interpreter.runtime.start)
    ours = {name: offset for name, offset in dataclasses.asdict(layout).items() if offset is not None}
    assert ours | {name: getattr(layouts, name) for name in expected if name.isupper()} == expected


@pytest.mark.parametrize("version", WITH_OURS)
def test_random_line_tables_are_read_as_the_interpreter_reads_them(version, python):
    for case in json.loads(subprocess.check_output([python, JOBS / "line_tables.py", "60"])):
        offsets, lines = line_tables.decode(version, bytes.fromhex(case["table"]), case["first_line"])
        starts, line = dict(case["starts"]), case["first_line"]
        for offset in range(0, case["size"], 2):
            line = starts.get(offset, line)
            assert lines[bisect_right(offsets, offset) - 1] == line


@pytest.mark.parametrize("version", WITH_OURS)
def test_a_freed_code_object_is_forgotten_and_its_successor_is_read_afresh(start_job, version, python):
    job = start_job(SCRIPT, "replaced", python=python)
    addresses = []
    with closing(Interpreter(Target(job.pid))) as interpreter:
        main = interpreter.threads()[job.pid]
        for number in range(6):
            job.wait_for(f"in {number}")
            frame = wait_until(lambda: interpreter.frames(main), "a stack")[2]
            place = frame.code.frame_at(frame.offset)
            assert (place.function, place.file, place.line) == (
                f"made_{number}",
                f"<made {number}>",
                number + 2,
            )
            addresses.append(frame.code.address)
            job.tell(f"next {number}")
            job.wait_for(f"out {number}")
            assert interpreter.code(frame.code.address) is None
            job.tell(f"make {number + 1}")
    assert len(set(addresses)) < len(addresses)
    job.finish()


@pytest.mark.parametrize("version", WITH_OURS)
def test_a_changing_stack_and_wild_addresses_give_an_answer_or_nothing(start_job, version, python):
    job = start_job(SCRIPT, "churning", python=python)
    chance = random.Random(1)
    with closing(Interpreter(Target(job.pid))) as interpreter:
        main = interpreter.threads()[job.pid]
        stacks = [wait_until(lambda: interpreter.frames(main), "a stack")]
        stacks += filter(None, (interpreter.frames(main) for _ in range(500)))
        assert all(stack[0].code.function == "<module>" for stack in stacks)
        near = [main, interpreter.runtime.start, stacks[0][0].address, stacks[0][0].code.address]
        wild = [chance.choice(near) + 8 * chance.randrange(-500, 500) for _ in range(200)]
        for address in [-8, 0, 1, 2**63, 2**64 + 8, *wild]:
            found = [
                ask(address) for ask in (interpreter.code, interpreter.code_around, interpreter.code_of_frame)
            ]
            found += [frame.code for frame in interpreter.frames(address)]
            assert all(code.function.isprintable() and code.start < code.end for code in filter(None, found))
        job.finish()
        assert (interpreter.threads(), interpreter.frames(main)) == ({}, [])


@pytest.mark.privileged
@pytest.mark.matrix
@pytest.mark.parametrize("release", ["3.9", "3.13"])
def test_a_job_in_other_namespaces_is_read_from_its_own_files(start_job, release, tmp_path):
    need_root()
    (tmp_path / "bin").mkdir()
    shutil.copy(need_python("3.10"), tmp_path / "bin" / f"python{release}")  # what the path means to us
    inside = f'mount --bind {need_python(release).parent.parent} {tmp_path} && exec "$@"'
    launcher = [need_tool("unshare"), "--pid", "--mount-proc", "--kill-child", "sh", "-c", inside, "sh"]
    job = start_job(SCRIPT, "parked", python=tmp_path / "bin" / f"python{release}", launcher=launcher)
    (child,) = psutil.Process(job.pid).children()
    with closing(Interpreter(Target(child.pid))) as interpreter:
        await_parked_frames(job, interpreter, child.pid)
    job.finish()


@pytest.mark.matrix
@pytest.mark.parametrize("flags", [["-pie", "-fPIE"], ["-no-pie", "-fno-PIE"]], ids=["moved", "fixed"])
def test_a_shared_build_is_read_though_the_program_has_copied_its_variables(start_job, flags, tmp_path):
    home = need_python("3.12").parent.parent
    (tmp_path / "main.c").write_text(
        "#include <Python.h>\n"
        "int main(int n, char **words) { return PyCode_Type.tp_name ? Py_BytesMain(n, words) : 1; }"
    )
    linking = [f"-L{home}/lib", "-lpython3.12", f"-Wl,-rpath,{home}/lib"]
    build = [need_tool("cc"), *flags, f"-I{home}/include/python3.12", "main.c", "-o", "embeds", *linking]
    subprocess.run(build, cwd=tmp_path, check=True)
    job = start_job(SCRIPT, "parked", python=tmp_path / "embeds", env={"PYTHONHOME": str(home)})
    with closing(Interpreter(Target(job.pid))) as interpreter:
        await_parked_frames(job, interpreter, job.pid)
    job.finish()


def test_a_process_without_python_is_refused():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        process.stdin.write(b"started\n")
        process.stdout.readline()
        target = Target(process.pid)
        with pytest.raises(OpprofdError, match=r"no CPython|may not be read"):  # the second under Yama
            Interpreter(target)
    with pytest.raises(NotFoundError):
        Interpreter(target)
