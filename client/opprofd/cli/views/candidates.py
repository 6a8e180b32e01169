"""The table of `ps`."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct
from rich.console import Console
from rich.table import Table

from opprofd.analysis.report.fields import present
from opprofd.analysis.text import printable
from opprofd.analysis.windows import role_name
from opprofd.protos.v1.inspect_pb2 import Candidate

_MOST_NAME_CELLS = 36


class CandidateRow(Struct):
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
    lines = [(row, _cells(row, depth)) for row, depth in _as_tree(rows)]
    titles = [title for title in lines[0][1] if any(cells[title] for _, cells in lines)]
    table = Table(box=None, pad_edge=False, header_style="bold")
    for title in titles:
        # A narrow terminal takes its room from the other columns: a PID that is cut is of no use.
        table.add_column(title, no_wrap=title in ("PID", "RANK", "ATTACH"), max_width=_MOST_NAME_CELLS)
    for row, cells in lines:
        table.add_row(*(printable(cells[title]) for title in titles), style=None if row.attachable else "dim")
    console.print(table)
    if refused := next((row for row in rows if row.remedy), None):
        console.print(printable(f"{refused.reason}: {refused.remedy}"), soft_wrap=True)


def _cells(row: CandidateRow, depth: int) -> dict[str, str]:
    places = (f"{name}={value}" for name, value in row.labels.items() if name != "user")
    return {
        "PID": str(row.pid),
        "USER": row.labels.get("user", ""),
        "NAME": "  " * min(depth, 4) + row.name,
        "ROLE": row.role,
        "RANK": "" if row.rank is None else str(row.rank),
        "FRAMEWORK": f"{row.framework or ''} {(row.framework_version or '').partition('+')[0]}".strip(),
        "GPUS": str(len(row.gpus) or ""),
        "WHERE": " ".join(places),
        "ATTACH": f"attached ({row.attachment_id})" if row.attached else "yes" if row.attachable else "no",
    }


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
