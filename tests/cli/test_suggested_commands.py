"""Each of our commands that a message suggests is found in the source and run, with a value for each placeholder."""

import ast
import os
import re
import shlex
import sys
from pathlib import Path

import pytest

from opprofd.analysis.findings.commands import opprofd_command
from opprofd.analysis.findings.evidence.process_stats import JobStats
from opprofd.client import Client
from tests.support.cli import Served, opprofd
from tests.support.jobs import Job
from tests.support.made_windows import record
from tests.support.scripted_loops import healthy, sample, together

ROOT = Path(__file__).parents[2]
COMPUTED = "COMPUTED"
"""Stands for a part that is only known when the message is written."""
UNTIL_INTERRUPTED = ("attach", "top", "diagnose", "demo")
VERDICTS = (0, 3, 4, 5)


def texts(tree):
    """Every string but the docstrings of modules and classes, which users do not see."""
    holders = (node for node in ast.walk(tree) if isinstance(node, ast.Module | ast.ClassDef))
    hidden = {part.value for node in holders for part in node.body if isinstance(part, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.JoinedStr):
            hidden.update(node.values)
            yield "".join(part.value if isinstance(part, ast.Constant) else COMPUTED for part in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in hidden:
            yield node.value


def built(tree):
    """What the findings' `opprofd_command` is asked for."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == opprofd_command.__name__:
            name, _, _, *flags = (getattr(part, "value", COMPUTED) for part in node.args)
            yield f"`opprofd {name} PID {' '.join(flag if isinstance(flag, str) else COMPUTED for flag in flags)}`"


def suggested():
    found = [path.read_text() for path in ROOT.glob("daemon/deploy/prometheus/alerts.yml")]
    for path in (path for part in ("daemon", "client") for path in (ROOT / part).rglob("*.py")):
        if "opprofd" in (source := path.read_text()) and ("`opprofd " in source or "_command(" in source):
            tree = ast.parse(source)
            found += [*texts(tree), *built(tree)]
    commands = {" ".join(one.split()) for text in found for one in re.findall("`opprofd ([^`]+)`", text)}
    return sorted({named(command) for command in commands})


def named(command):
    """A computed part is what its place asks for."""
    command = re.sub(r"{{.*}}", COMPUTED, command)  # an alert's labels
    for before, name in (("detach|--job", "ID"), ("python", "SCRIPT"), ("-d", "TIME"), (r"^\w+", "PID")):
        command = re.sub(f"({before}) {COMPUTED}", rf"\1 {name}", command)
    return command


@pytest.fixture(scope="module")
def served():
    with Served() as daemon:
        yield daemon


@pytest.fixture(scope="module")
def job():
    job = Job("numpy_loop.py", launcher=["nice"])
    yield job
    job.kill()


@pytest.mark.parametrize("command", suggested())
def test_it_runs(command, job, served, tmp_path):
    name = command.split()[0]
    if name == "serve":  # it never ends, and the fixture has run it
        assert command == name and served.address
        return
    latest = Path(os.environ["XDG_STATE_HOME"], "opprofd", "recordings", "latest.opprof")
    latest.parent.mkdir(parents=True)
    record(latest, sample(healthy(100), 6))
    (tmp_path / "script.py").touch()
    values = {
        "PID": job.pid,
        "ADDR": served.address,
        "FILE": latest if name in ("report", "diff", "diagnose", "export") else "new.opprof",
        "DIR": "new",
        "NAME": "localhost",
        "TIME": "1s",
        "SCRIPT": "script.py",
        "COMMAND": f"{sys.executable} script.py",
        "python": sys.executable,
    }
    # These are suggested only to someone who has named daemons already.
    of_jobs = name == "jobs" or "--job" in command
    needs_attachment = of_jobs or (name in ("detach", "dump") and "ADDR" in command)
    if needs_attachment:
        with Client(served.address) as client:
            attachment = client.attach(job.pid)
            next(client.stream(attachment.id))
        values["ID"] = attachment.job.id if of_jobs else attachment.id
    words = shlex.split(re.sub(r"(?<!\S)\w+(?!\S)", lambda word: str(values.get(word[0], word[0])), command))
    if of_jobs:
        words += ["--address", served.address]
    if name in UNTIL_INTERRUPTED and not {"-d", "--background"} & set(words):
        words += ["-d", "1s"]
    try:
        assert opprofd(*words, cwd=tmp_path, code=None if name == "diagnose" else 0).returncode in VERDICTS
    finally:
        if needs_attachment or "--background" in words:
            opprofd("detach", "--all", "--address", served.address)


def test_the_search_finds_plain_and_computed_commands():
    assert {"ps", "dump PID", "diagnose PID -d TIME", "detach ID --address ADDR"} <= set(suggested())


def test_a_findings_command_names_the_processes_that_still_run():
    first, second = (sample(healthy(100), 4, pid=100 + rank, rank=rank) for rank in range(2))

    def command(name):
        job = JobStats(together(first, second))
        return opprofd_command(name, job.trainers[0], job)

    assert (command("diagnose"), command("dump")) == ("`opprofd diagnose 100 101`", "`opprofd dump 100`")
    first[-1].ended = second[-1].ended = True
    assert "`" not in command("dump")
