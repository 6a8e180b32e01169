"""Loading the agent the plain way, by import: into a job that we start, or into this process."""

import importlib.util
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

from opprofd.common.errors import OpprofdError

_STARTUP_FOLDER = str(Path(__file__).parent / "startup")
_PACKAGE = "_opprofd_agent"


def job_environment(daemon_pid: int, trace: bool, base: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The whole environment for a job: `base`, plus a hook for each of its Python processes.

    The hook lets the daemon read the process under Yama and, with `trace`, imports the agent.
    """
    environment = dict(base)
    # An empty entry would put the working folder on the job's path.
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [_STARTUP_FOLDER, base.get("PYTHONPATH")]))
    environment["OPPROFD_JOB_DAEMON"] = f"{daemon_pid}:{_start_ticks(daemon_pid)}"
    environment.pop("OPPROFD_JOB_AGENT", None)
    if trace:
        environment["OPPROFD_JOB_AGENT"] = _agent_file()
    return environment


def load_agent() -> ModuleType:
    """Starts the agent in this process, where a daemon finds it with no ptrace, and returns its package.

    It can be called again, also after a fork.
    """
    if _PACKAGE not in sys.modules:
        spec = importlib.util.spec_from_file_location(_PACKAGE, _agent_file())
        assert spec and spec.loader
        package = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(package)
        sys.modules.setdefault(_PACKAGE, package)
    agent = sys.modules[_PACKAGE]
    try:
        agent.start("import")
    except (OSError, RuntimeError) as error:
        raise OpprofdError(f"the agent could not start: {error}", "it needs a thread and 3 sockets") from None
    return agent


def _agent_file() -> str:
    spec = importlib.util.find_spec("opprofd.agent")
    if spec is None or spec.origin is None:
        raise OpprofdError("this installation lacks the agent", "install opprofd again")
    return spec.origin


def _start_ticks(pid: int) -> str:
    """Empty if /proc hides the process."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19].decode()
    except OSError:
        return ""
