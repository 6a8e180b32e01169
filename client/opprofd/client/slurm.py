"""Asking Slurm for a job's nodes."""

import os
import re
import shutil
import subprocess

from opprofd.client.addresses import expand_addresses
from opprofd.common.endpoints import DEFAULT_PORT
from opprofd.common.errors import NotFoundError, UsageError

_TIMEOUT_S = 30
_NAME_THEM = "name its daemons with --address or --hosts-file"
# Also a task of an array. A component of a heterogeneous job stands for all of that job.
_JOB_ID = re.compile(r"(?:[^/]*/)?(\d+(?:_\d+)?)(?:\+\d+)?", re.ASCII)
# The controller forgets a job some minutes after its end. Only the accounting knows it then.
_QUESTIONS = (
    ("squeue", "--noheader", "--states=all", "--format=%N"),
    ("sacct", "--noheader", "--allocations", "--duplicates", "--parsable2", "--format=NodeList"),
)


def slurm_addresses(job: str, port: int = DEFAULT_PORT) -> list[str]:
    """Of the daemons on the nodes that a Slurm job has or had."""
    match = _JOB_ID.fullmatch(job)
    questions = [question for question in _QUESTIONS if shutil.which(question[0])]
    if not match or not questions:
        why = "Slurm's squeue is not here" if match else "that is not a Slurm job's id"
        raise UsageError(f"no daemon was named for job {job!r}, and {why}", _NAME_THEM)
    answers = []
    for question in questions:
        node_lists, complaint = _ask(*question, f"--jobs={match[1]}")
        if node_lists:
            return expand_addresses(node_lists, port=port)
        answers.append(f"{question[0]}: {complaint or 'none'}")
    raise NotFoundError(
        f"Slurm names no nodes for job {job} ({'; '.join(answers)})", f"if it has started, {_NAME_THEM}"
    )


def _ask(*command: str) -> tuple[list[str], str]:
    """The node lists, and what the command complained of."""
    # A user's own defaults would filter the answer.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        result = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=environment,
            timeout=_TIMEOUT_S,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return [], f"no answer in {_TIMEOUT_S} s"
    lines = map(str.strip, result.stdout.splitlines() if result.returncode == 0 else ())
    node_lists = [line for line in lines if line not in ("", "(null)", "None assigned")]
    return node_lists, result.stderr.strip().rpartition("\n")[2]
