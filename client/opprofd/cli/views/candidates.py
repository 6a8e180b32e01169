"""The table of `ps`."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct
from rich.console import Console
from rich.text import Text

from opprofd.analysis.views.fields import Field
from opprofd.analysis.views.layout import Layout
from opprofd.analysis.window import present, role_name
from opprofd.cli.views.tables import aligned
from opprofd.common.text import printable
from opprofd.protos.v1.inspect_pb2 import Candidate


class CandidateRow(Struct, eq=False):
    pid: int
    parent_pid: int | None
    name: str
    role: str
    rank: int | None
    framework: str | None
    framework_version: str | None
    python_version: str | None
    labels: dict[str, str]
    gpus: list[str]
    attachable: bool
    reason: str | None
    remedy: str | None
    attached: bool
    attachment_id: str | None


def candidate_rows(candidates: Iterable[Candidate]) -> list[CandidateRow]:
    return [_row(candidate) for candidate in candidates]


def _row(candidate: Candidate) -> CandidateRow:
    process = candidate.process
    return CandidateRow(
        pid=process.pid,
        parent_pid=process.parent_pid or None,
        name=process.name,
        role=role_name(process.role),
        rank=present(process, "rank"),
        framework=process.framework or None,
        framework_version=process.framework_version or None,
        python_version=process.python_version or None,
        labels=dict(sorted(process.labels.items())),
        gpus=list(candidate.gpu_uuids),
        attachable=candidate.attachable,
        reason=candidate.reason or None,
        remedy=candidate.remedy or None,
        attached=bool(candidate.attachment_id),
        attachment_id=candidate.attachment_id or None,
    )


def print_candidates(rows: Sequence[CandidateRow], console: Console) -> None:
    if not rows:
        console.print("No Python or GPU process is running. `opprofd demo` starts one.")
        return
    depths = dict(_as_tree(rows))
    fields = (
        Field("PID", "id", "pid"),
        Field("USER", "text", lambda row: row.labels.get("user")),
        Field("NAME", "text", lambda row: "  " * min(depths[row], 4) + row.name),
        Field("ROLE", "text", "role"),
        Field("RANK", "id", "rank"),
        Field("FRAMEWORK", "text", _framework),
        Field("GPUS", "count", lambda row: len(row.gpus) or None),
        Field(
            "WHERE",
            "text",
            lambda row: " ".join(f"{k}={v}" for k, v in row.labels.items() if k != "user") or None,
        ),
        Field("ATTACH", "id", _attach_state),
    )
    table = Layout("summary").table("Processes", list(depths), fields, usual_rows=None)
    lines, _ = aligned(table, console.width if console.is_terminal else None)
    styles = ["bold", *("" if row.attachable else "dim" for row in depths)]
    console.print(Text("\n").join(map(Text, lines, styles)), soft_wrap=True)
    if refused := next((row for row in rows if row.remedy), None):
        console.print(printable(f"{refused.reason}: {refused.remedy}"), soft_wrap=True)


def _framework(row: CandidateRow) -> str | None:
    return row.framework and f"{row.framework} {(row.framework_version or '').partition('+')[0]}"


def _attach_state(row: CandidateRow) -> str:
    return f"attached ({row.attachment_id})" if row.attached else "yes" if row.attachable else "no"


def _as_tree(rows: Sequence[CandidateRow]) -> Iterator[tuple[CandidateRow, int]]:
    """Each process under its parent, with its depth. `rows` has parents first."""
    children: dict[int | None, list[CandidateRow]] = defaultdict(list)
    listed: set[int] = set()
    for row in rows:
        children[row.parent_pid if row.parent_pid in listed else None].append(row)
        listed.add(row.pid)
    pending = [(row, 0) for row in reversed(children[None])]
    while pending:
        row, depth = pending.pop()
        yield row, depth
        pending += [(child, depth + 1) for child in reversed(children.pop(row.pid, []))]
