"""The table of `ps`."""

from collections.abc import Sequence
from typing import Any

from rich.text import Text

from opprofd.analysis.views.fields import Field
from opprofd.analysis.views.layout import Layout
from opprofd.analysis.window import present, role_name
from opprofd.cli.views.console import make_console
from opprofd.cli.views.tables import aligned
from opprofd.common.text import printable
from opprofd.protos.v1.inspect_pb2 import Candidate


def as_json(candidate: Candidate) -> dict[str, Any]:
    process = candidate.process
    return {
        "pid": process.pid,
        "parent_pid": process.parent_pid or None,
        "name": process.name,
        "role": role_name(process.role),
        "rank": present(process, "rank"),
        "framework": process.framework or None,
        "framework_version": process.framework_version or None,
        "python_version": process.python_version or None,
        "labels": dict(sorted(process.labels.items())),
        "gpus": list(candidate.gpu_uuids),
        "attachable": candidate.attachable,
        "reason": candidate.reason or None,
        "remedy": candidate.remedy or None,
        "attached": bool(candidate.attachment_id),
        "attachment_id": candidate.attachment_id or None,
    }


def print_candidates(rows: Sequence[Candidate]) -> None:
    """Each process under its parent. `rows` has parents first."""
    console = make_console()
    if not rows:
        console.print("No Python or GPU process is running. `opprofd demo` starts one.")
        return
    paths: dict[int, tuple[int, ...]] = {}  # the positions of a process's ancestors, and its own
    for index, row in enumerate(rows):
        paths[row.process.pid] = (*paths.get(row.process.parent_pid, ()), index)
    tree = sorted(rows, key=lambda row: paths[row.process.pid])
    fields = (
        Field("PID", "id", "process.pid"),
        Field("USER", "text", lambda row: row.process.labels.get("user")),
        Field("NAME", "text", lambda row: "  " * min(len(paths[row.process.pid]) - 1, 4) + row.process.name),
        Field("ROLE", "text", lambda row: role_name(row.process.role)),
        Field("RANK", "id", lambda row: present(row.process, "rank")),
        Field("FRAMEWORK", "text", _framework),
        Field("GPUS", "count", lambda row: len(row.gpu_uuids) or None),
        Field("WHERE", "text", _where),
        Field("ATTACH", "id", _attach_state),
    )
    table = Layout("summary").table("Processes", tree, fields, usual_rows=None)
    lines, _ = aligned(table, console.width if console.is_terminal else None)
    styles = ["bold", *("" if row.attachable else "dim" for row in tree)]
    console.print(Text("\n").join(map(Text, lines, styles)), soft_wrap=True)
    if refused := next((row for row in rows if row.remedy), None):
        console.print(printable(f"{refused.reason}: {refused.remedy}"), soft_wrap=True)


def _framework(row: Candidate) -> str | None:
    name, version = row.process.framework, row.process.framework_version
    return f"{name} {version.partition('+')[0]}" if name else None


def _where(row: Candidate) -> str | None:
    return " ".join(f"{k}={v}" for k, v in sorted(row.process.labels.items()) if k != "user") or None


def _attach_state(row: Candidate) -> str:
    return f"attached ({row.attachment_id})" if row.attachment_id else "yes" if row.attachable else "no"
