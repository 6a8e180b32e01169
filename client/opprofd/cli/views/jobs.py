"""The table of `jobs`, and the list that the live screen begins with when several jobs are in view."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING

from rich.text import Text

from opprofd.analysis.report import Report
from opprofd.analysis.report.jobs import JobRow
from opprofd.analysis.views.fields import Field
from opprofd.analysis.views.layout import Layout
from opprofd.analysis.window.jobs import JobKey
from opprofd.analysis.window.wording import counted
from opprofd.cli.views.console import hanging, line, make_console
from opprofd.cli.views.sections import VERDICT_LOOKS
from opprofd.cli.views.tables import aligned
from opprofd.common.units import format_ms

if TYPE_CHECKING:
    from opprofd.client.fleet.statuses import JobStatus

_ENDED_SHOWN = 20
NUMBER_KEYS = "123456789"


def print_jobs(jobs: Sequence["JobStatus"], top: int | None) -> None:
    console = make_console()
    if not jobs:
        console.print(
            "The daemons have no job. `opprofd attach PID --background --address ADDR` gives them one."
        )
        return
    shown = jobs[: top or sum(job.running for job in jobs) + _ENDED_SHOWN]
    fields = (
        Field("JOB", "id", "id"),
        Field("USER", "text", "user"),
        Field("NAME", "text", "name"),
        Field("NODES", "count", lambda job: len(job.nodes)),
        Field("RANKS", "id", _ranks),
        Field("STEP", "id", lambda job: job.step_ms and format_ms(job.step_ms)),
        Field("STATE", "text", _state),
        Field("VERDICT", "text", _short_verdict),
    )
    table = Layout("summary").table("Jobs", shown, fields, usual_rows=None)
    lines, _ = aligned(table, console.width if console.is_terminal else None)
    texts = list(map(Text, lines, ["bold", *("" if job.running else "dim" for job in shown)]))
    if rest := len(jobs) - len(shown):
        texts.append(line((f"{rest:,} more; --top N shows N jobs", "dim")))
    notes = [
        text
        for job in shown
        if job.running and job.verdict and job.verdict.outcome != "no_bottleneck"
        for text in hanging(f"{job.id}  ", job.verdict.headline, console.width)
    ]
    if any(job.verdict is None for job in shown):
        notes.append(line(("`opprofd diagnose --job ID` judges an ended job from its history", "dim")))
    console.print(Text("\n").join(texts + [Text()] * bool(notes) + notes), soft_wrap=True)


def job_list(
    report: Report, running: Mapping[JobKey, bool], height: int, with_keys: bool = True
) -> list[Text]:
    """Two lines for each job, in the order of `running`, with the key that opens it."""
    rows = {JobKey(row.id or "", row.user or ""): row for row in report.jobs}
    fitting = len(running) if 2 * len(running) <= height else max((height - 1) // 2, 1)
    lines = []
    for index, job in enumerate(list(running)[:fitting]):
        if row := rows.get(job):
            facts = "  ".join(filter(None, (*job_facts(row), "ended" * (not running[job]))))
            key = f"{NUMBER_KEYS[index : index + 1]:<3}" * with_keys
            lines.append(line((key, "bold cyan"), (job.id or "(unnamed)", "bold"), "  ", facts))
            verdict = row.verdict
            lines.append(
                line("   ", VERDICT_LOOKS[verdict.outcome], "  ", verdict.headline) if verdict else Text()
            )
    if rest := len(running) - fitting:
        lines.append(line((f"{rest:,} more; j goes through them all, and `opprofd jobs` lists them", "dim")))
    return lines


def job_facts(job: JobRow) -> tuple[str | None, ...]:
    ranks = _ranks(job)
    return (
        job.user,
        job.name,
        counted(len(job.nodes), "node"),
        ranks and f"{ranks} rank{'s' * (ranks != '1')}",
        f"step {format_ms(job.steps.mean_ms)}" if job.steps else None,
    )


def _ranks(job: "JobStatus | JobRow") -> str | None:
    seen = len(job.ranks)
    if job.world_size and seen < job.world_size:
        return f"{seen} of {job.world_size}"
    return str(seen) if seen else None


def _state(job: "JobStatus") -> str:
    if job.running or job.end is None:
        return "running" if job.running else "ended"
    end = datetime.fromisoformat(job.end.replace("Z", "+00:00")).astimezone()
    return end.strftime("ended %H:%M" if end.date() == datetime.now().astimezone().date() else "ended %b %d")


def _short_verdict(job: "JobStatus") -> str | None:
    if job.verdict is None:
        return None
    label = VERDICT_LOOKS[job.verdict.outcome][0]
    return f"{label} ({job.findings[0].kind})" if job.verdict.outcome == "finding" and job.findings else label
