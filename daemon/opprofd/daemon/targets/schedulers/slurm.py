"""The id of a process's Slurm job, as squeue shows it."""

import re
import subprocess
from collections.abc import Mapping

from opprofd.daemon.linux import procfs
from opprofd.daemon.targets.schedulers.answers import Answers

VARIABLES = ("SLURM_JOB_ID", "SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID")
_NUMBER = re.compile(r"[0-9]{1,20}")
_JOB_CGROUP = re.compile(r"slurm.*/job_([0-9]+)(?:/|$)", re.MULTILINE)
# From Slurm 26.05 on, the cgroup has this id, which users do not know, in place of the number.
_SLUID_CGROUP = re.compile(r"slurmstepd\.scope/(s[0-9A-Z]{13})/")
_STEP_TITLE = re.compile(r"slurmstepd: \[([0-9]+)\.")
_MOST_ANCESTORS = 64
_SQUEUE_TIMEOUT_S = 10


def job_of(pid: int, cgroups: str, environment: Mapping[str, str]) -> str | None:
    """Empty outside Slurm, and None until Slurm has answered."""
    cgroup, sluid = _JOB_CGROUP.search(cgroups), _SLUID_CGROUP.search(cgroups)
    if not (cgroup or sluid or "SLURM_JOB_ID" in environment):
        return ""
    number = None
    if step := _find_step(pid):
        number, task = step
        environment = procfs.environment(task)  # a launcher may have given its children another
    number = (cgroup and cgroup[1]) or number or _number(environment, "SLURM_JOB_ID")
    if number is None:
        return sluid[1] if sluid else ""
    return _shown_id(number, environment)


def _shown_id(number: str, environment: Mapping[str, str]) -> str | None:
    """A job inherits the variables of the job that submitted it, so none of them is taken on its own."""
    parts = [value for name, value in environment.items() if name.startswith("SLURM_JOB_ID_HET_GROUP_")]
    if number in parts:  # they train together, so all go by the leader's id
        return _number(environment, "SLURM_JOB_ID_HET_GROUP_0") or number
    array, task = _number(environment, "SLURM_ARRAY_JOB_ID"), _number(environment, "SLURM_ARRAY_TASK_ID")
    if not (array and task and environment.get("SLURM_JOB_ID") == number):
        return number
    answer = "" if array == number else _QUEUE.get(number)
    return answer if answer is None else answer or f"{array}_{task}"


def _ask_squeue(number: str) -> str:
    """Empty if it cannot say."""
    command = ["squeue", "--noheader", "--states=all", f"--jobs={number}", "--format=%A %i"]
    try:
        result = subprocess.run(command, input=b"", capture_output=True, timeout=_SQUEUE_TIMEOUT_S)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    found = re.search(rf"^{number} ([0-9_]+)$", result.stdout.decode(errors="replace"), re.MULTILINE)
    return found[1] if found else ""


_QUEUE = Answers(_ask_squeue)


def _number(environment: Mapping[str, str], name: str) -> str | None:
    value = environment.get(name, "")
    return value if _NUMBER.fullmatch(value) else None


def _find_step(pid: int) -> tuple[str, int] | None:
    """The job's number in the title of root's slurmstepd above `pid`, and the task that it started."""
    stat = procfs.read_stat(pid)
    for _ in range(_MOST_ANCESTORS):
        if stat is None or (parent := procfs.read_stat(stat.parent_pid)) is None:
            break
        if parent.name == "slurmstepd" and procfs.read_status(stat.parent_pid).numbers("Uid")[:1] == [0]:
            title = _STEP_TITLE.match(" ".join(procfs.command_line(stat.parent_pid)))
            return (title[1], pid) if title else None
        pid, stat = stat.parent_pid, parent
    return None
