"""Runs at the start of every Python process of a job that opprofd started. See ../launch.py.

This folder is on the job's PYTHONPATH, so it holds nothing else. Any Python must be able to parse the file.
"""

# mypy: allow-untyped-defs, allow-untyped-calls

import os
import sys

_PR_SET_PTRACER = 0x59616D61
_START_TICKS = 19  # of the fields that follow the name in /proc/PID/stat
_PACKAGE = "_opprofd_agent"


def _daemon_pid():
    """None once the daemon has ended, and in a PID namespace where its number is another process's."""
    pid, _, start_ticks = os.environ["OPPROFD_JOB_DAEMON"].partition(":")
    if start_ticks:
        with open("/proc/" + pid + "/stat", "rb") as stat:
            if stat.read().rpartition(b")")[2].split()[_START_TICKS].decode() != start_ticks:
                return None
    return int(pid)


def _allow_daemon():
    """Under Yama only ancestors may read a process, unless it names another. A fork forgets the name."""
    try:
        import ctypes

        pid = _daemon_pid()
        if pid:
            ctypes.CDLL(None).prctl(_PR_SET_PTRACER, *map(ctypes.c_ulong, (pid, 0, 0, 0)))
    except Exception:
        pass


def _is_main_interpreter():
    """`site` runs in subinterpreters too, and the end of one that held our thread would abort the job."""
    try:
        __import__("_signal").signal(1, None)  # sets nothing, and is a ValueError in a subinterpreter
    except Exception as error:
        return isinstance(error, TypeError)


def _import_agent():
    try:
        from importlib import util

        spec = util.spec_from_file_location(_PACKAGE, os.environ["OPPROFD_JOB_AGENT"])
        if spec and spec.loader:
            agent = util.module_from_spec(spec)
            spec.loader.exec_module(agent)
            sys.modules.setdefault(_PACKAGE, agent).start("import", follow_forks=True)
    except Exception:
        pass


# No abspath, which fails once the working folder is deleted.
sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]

if hasattr(os, "register_at_fork") and _is_main_interpreter():
    _allow_daemon()
    os.register_at_fork(after_in_child=_allow_daemon)
    if os.environ.get("OPPROFD_JOB_AGENT"):
        _import_agent()

# Now the job's own. If it has none, `site` expects the ImportError; any other error it reports as usual.
_this_module = sys.modules.pop("sitecustomize")  # kept, as old Pythons empty a module that is let go
__import__("sitecustomize")
