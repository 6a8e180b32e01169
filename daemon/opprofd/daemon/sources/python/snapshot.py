"""Every Python thread's stack at one moment."""

from collections.abc import Callable
from contextlib import closing

from opprofd.analysis.classify.roles import role_hint_of
from opprofd.common.errors import OpprofdError
from opprofd.daemon.sources.python.failures import explain
from opprofd.daemon.sources.python.formats import ThreadSnapshot, parse_dump
from opprofd.daemon.sources.python.pyspy import PySpy
from opprofd.daemon.targets import permissions
from opprofd.daemon.targets.target import Target

_TIMEOUT_S = 20.0
_ATTEMPTS = 3


def take_snapshot(
    target: Target, command: str = "attach", on_cost: Callable[[int], None] | None = None
) -> list[ThreadSnapshot]:
    """Tries again since a read without a pause can tear. Notes on `target` what the stacks show of it."""
    if not permissions.may_read_memory(target.pid):
        raise permissions.denial(target.pid, command)
    printed = b""
    for _ in range(_ATTEMPTS):
        with closing(PySpy(["dump", "--json", "--nonblocking", "--pid", str(target.pid)])) as spy:
            if not spy.wait(_TIMEOUT_S):
                raise OpprofdError("py-spy did not answer in time", "the job's files may be on a hung mount")
            printed = bytes(spy.output)
        if on_cost is not None:
            on_cost(spy.cpu_ns)
        if not target.alive():  # the stacks could be those of a new owner of the PID
            break
        if printed.startswith(b"["):
            threads = parse_dump(printed)
            target.role_hint = max(target.role_hint, role_hint_of(thread.stack for thread in threads))
            return threads
    raise explain(target, printed, command)
