"""The text that a job runs to get the agent: agent/_bootstrap.py, around agent/_unpack.py and the sources."""

import base64
import functools
import importlib.util
import json
import zlib
from pathlib import Path

from opprofd.common.errors import OpprofdError

_BOOTSTRAP, _UNPACK = "_bootstrap.py", "_unpack.py"


def bootstrap_text(own_pid: int, deadline_unix_ns: int, method: str, script: str = "") -> str:
    """It does nothing in another process or after the deadline. `script` is a file for it to remove."""
    bootstrap, unpack, sources = _agent_texts()
    unpack = _fill(unpack, METHOD=method, SCRIPT=script, SOURCES=sources)
    return _fill(bootstrap, PID=str(own_pid), DEADLINE=spell_deadline(deadline_unix_ns), UNPACK=unpack)


def spell_deadline(unix_ns: int) -> str:
    return f"{unix_ns:020}"


def _fill(template: str, **values: str) -> str:
    for name, value in values.items():
        template = template.replace(f'"@{name}@"', ascii(value), 1)
    return template


@functools.cache
def _agent_texts() -> tuple[str, str, str]:
    spec = importlib.util.find_spec("opprofd.agent")
    if spec is None or spec.origin is None:
        raise OpprofdError("this installation lacks the agent", "install opprofd again")
    folder = Path(spec.origin).parent
    files = {str(file.relative_to(folder)): file.read_text("utf-8") for file in sorted(folder.rglob("*.py"))}
    bootstrap, unpack = files.pop(_BOOTSTRAP), files.pop(_UNPACK)
    return bootstrap, unpack, base64.b64encode(zlib.compress(json.dumps(files).encode())).decode()
