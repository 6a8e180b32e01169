"""The account of one stalled process: what it waits for, and who should end that."""

from collections.abc import Iterable

from opprofd.analysis.breakdown import activities
from opprofd.analysis.classify.matching import is_marked
from opprofd.analysis.classify.rules import Mark, Phase
from opprofd.analysis.findings import thresholds
from opprofd.analysis.findings.commands import shell_command
from opprofd.analysis.findings.evidence.process_stats import JobStats, ProcessStats
from opprofd.analysis.findings.evidence.progress.account import Account
from opprofd.analysis.findings.evidence.progress.stalled import Doing, Stalled, blocker_of, is_stopped, sleeps
from opprofd.analysis.findings.evidence.workers import busiest_worker
from opprofd.analysis.findings.rows import Rows
from opprofd.analysis.findings.wording import call_path, who
from opprofd.analysis.window import end_unix_ns
from opprofd.protos.v1.common_pb2 import Process
from opprofd.protos.v1.window_pb2 import Blocker

_LISTED = 4
_READ_IT = (
    "Read the pipe while the writer runs, or send the output to a file. "
    "With subprocess, call communicate() in place of wait(), and empty a queue before you join its writer."
)
_AFTER_FORK = "Start the children with the spawn or forkserver method, or before any other thread."
_POOL = (
    "A task that waits for another task of its own pool can wait for ever. Give each level a pool of its own."
)
_TASKS = ("concurrent/futures/_base.py", "multiprocessing/pool.py")
_ENDLESS = "See why the loop's condition is never met, and limit its rounds."


def account_of(stalled: Stalled) -> Account:
    one, rows = stalled.whole, stalled.rows
    waits_for_others = rows.doing(activities.DATA, activities.LOCK).weight >= 1 / 2
    if waits_for_others and not is_stopped(stalled.during) and (account := _of_helper(stalled)):
        return account
    if stalled.doing is Doing.SLEEPS or is_stopped(stalled.during):
        doing, advice = _wait(stalled.during, rows, stalled.job)
    elif stalled.doing is Doing.WAITS_FOR_GPU:
        doing = f"waits for its GPU{rows.at}"
        advice = "The kernel that does not finish was launched earlier. CUDA_LAUNCH_BLOCKING=1 shows where."
    elif stalled.doing is Doing.IN_ONE_CALL:
        doing, advice = f"is busy at one line{rows.at}", "See what the call in this line was given."
    else:
        doing, advice = f"keeps running a few lines{rows.at}", _ENDLESS
    evidence = [call_path(rows.stack), *_threads(stalled.during), *_ended_helpers(stalled)]
    return Account(one, f"{who(one)} {doing}", rows.line, evidence, advice)


def _of_helper(stalled: Stalled) -> Account | None:
    """The worker or thread that it waits for, if one is in the user's code."""
    one, blocker = stalled.whole, blocker_of(stalled.during)
    if blocker.action and not is_marked(Mark.BLOCKED, *stalled.rows.stack[-1:]):
        return None  # a lock, a file or a pipe of its own
    if stopped := next(filter(is_stopped, stalled.helpers), None):
        helper, name, rows = stopped, who(stopped), stopped.rows
    elif (worker := busiest_worker(stalled.during, stalled.helpers, stuck=True)) and not _is_idle(
        worker.rows
    ):
        helper, name, rows = worker
    else:
        helper, name, rows = stalled.during, "", stalled.rows
    if helper is stalled.during:
        if not (thread := _awaited_thread(stalled)):
            return None
        name, rows = thread
        doing, advice = (
            f"stays{rows.at}",
            _POOL if _is_for_task(rows) else "See why that thread does not get on.",
        )
    elif sleeps(rows):
        doing, advice = _wait(helper, rows, stalled.job)
    else:
        doing, advice = f"is busy{rows.at}", _ENDLESS
    evidence = [call_path(rows.stack), call_path(stalled.rows.stack, who(one)), *_threads(stalled.during)]
    return Account(helper, f"{who(one)} waits for {name}, which {doing}", rows.line, evidence, advice)


def _awaited_thread(stalled: Stalled) -> tuple[str, Rows] | None:
    """One that wakes now and then without working is more likely a heartbeat."""
    joins = is_marked(Mark.THREAD_JOIN, *stalled.rows.stack[-3:]) or _is_for_task(stalled.rows)
    threads = _own_threads(stalled.during, stuck=not joins)
    return next(((name, rows) for name, rows in threads.items() if joins or not _is_idle(rows)), None)


def _is_idle(rows: Rows) -> bool:
    """It waits to be given work, and not in the middle of loading a batch."""
    waits = rows.doing(activities.DATA) - rows.in_phase(Phase.DATA)
    return waits.part_of(rows) > 1 / 2 and not _calls(rows, "put") and not _is_for_task(rows)


def _is_for_task(rows: Rows) -> bool:
    return any(frame.file.endswith(_TASKS) for frame in rows.stack[-4:])


def _calls(rows: Rows, name: str) -> bool:
    return any(frame.function.rpartition(".")[2] == name for frame in rows.stack[-3:])


def _wait(one: ProcessStats, rows: Rows, job: JobStats) -> tuple[str, str]:
    """What a sleeping process does, and the advice."""
    blocker, at = blocker_of(one), rows.at
    kind = blocker.kind or next(iter(rows.by(lambda row: row.waits_for or row.activity)), "")
    if is_stopped(one):
        resume = f" with {shell_command('kill', '-CONT', one.process.pid)}" * one.is_alive
        return (
            f"was stopped by a signal or a debugger{at}",
            f"Resume it{resume}, or let go of it in the debugger.",
        )
    if blocker.HasField("child"):
        waits = f"waits{at} for its child {_named([blocker.child])}"
        if blocker.action == "write":
            return f"{waits}, which {_writes(blocker, '', one, job)}", _READ_IT
        return waits, "See why that program does not end, and give the wait a timeout."
    if kind == "pipe" and blocker.action == "write":
        return _writes(blocker, at, one, job), _READ_IT
    if rows.doing(activities.DATA).weight >= 1 / 2:
        return _on_queue(one, rows, job)
    if kind == "openmp" and blocker.forked:
        return f"waits{at} for OpenMP's threads, which its fork did not copy", _AFTER_FORK
    if "lock" in (kind, blocker.action) and not is_marked(Mark.BLOCKED, *rows.stack[-1:]):
        return _on_lock(one, blocker, at)
    if any("/asyncio/" in frame.file for frame in rows.stack[-3:]) and not blocker.name:
        return f"waits{at} in an event loop in which no task can go on", "Find the task that awaits in vain."
    return _on_descriptor(one, kind, blocker, at)


def _writes(blocker: Blocker, at: str, one: ProcessStats, job: JobStats) -> str:
    blocked = f"is blocked{at}, writing" if at else "is blocked writing"
    pipe = f"{blocked} to a full pipe" + f" (its {blocker.name})" * bool(blocker.name)
    # A forked writer often keeps the reading end open as well.
    writer = blocker.child.pid or one.process.pid
    readers = [holder for holder in blocker.holders if holder.pid != writer] or blocker.holders
    if not readers:
        return f"{pipe} that nobody reads"
    known = next(
        (each for each in job.processes if (each.host, each.process.pid) == (one.host, readers[0].pid)), None
    )
    where = known.during(known.windows[-2:]).rows.at if known and known.key != one.key else ""
    return f"{pipe} that {_named(readers)} should read" + f", but that process is{where}" * bool(where)


def _on_queue(one: ProcessStats, rows: Rows, job: JobStats) -> tuple[str, str]:
    what = "for room in a full queue" if _calls(rows, "put") else "on an empty queue or pipe"
    waits = f"waits{rows.at} " + ("for the result of a task" if _is_for_task(rows) else what)
    if zombies := blocker_of(one).zombies:
        advice = (
            "See in the job's output why it ended. Give the wait a timeout, and check that the workers live."
        )
        return f"{waits}, and its child {_named(zombies[:1])} has died", advice
    if any(not helper.windows[-1].ended for helper in job.helpers(one)):
        advice = (
            "A task or its result may have been lost, as when a worker is killed. Give the wait a timeout."
        )
        return f"{waits}, while its workers are idle", advice
    if _own_threads(one):
        return waits, "See why the other threads do not serve the queue, and give the wait a timeout."
    advice = (
        "A producer or consumer may have died of an error: look in the job's output. Give the wait a timeout."
    )
    return f"{waits}, and no other thread or child process runs your code", advice


def _on_lock(one: ProcessStats, blocker: Blocker, at: str) -> tuple[str, str]:
    if blocker.name:
        held = f", which {_named(blocker.holders)} has open" * bool(blocker.holders)
        return f"waits{at} for the lock on {blocker.name}{held}", "Find the process that holds that lock."
    threads = _own_threads(one)
    if blocker.action and blocker.forked and not threads:
        inherited = "was probably held when it was forked, and that none of its threads can release"
        return f"waits{at} for a lock that {inherited}", _AFTER_FORK
    if threads:
        name, rows = next(iter((_own_threads(one, stuck=True) or threads).items()))
        advice = "If each holds a lock that the other wants, take the locks in the same order everywhere."
        return f"waits{at} for a lock, and {name} stays{rows.at}", advice
    return (
        f"waits{at} for a lock",
        "Find who took this lock and did not release it. It may be this thread itself.",
    )


def _on_descriptor(one: ProcessStats, kind: str, blocker: Blocker, at: str) -> tuple[str, str]:
    timeout = "Find what should end this wait, and give it a timeout."
    if blocker.action == "accept":
        return f"waits{at} for a connection" + f" to {blocker.name}" * bool(blocker.name), timeout
    if blocker.name == "stdin" and kind != "socket":
        return f"waits{at} for input on its stdin", "Answer it, or remove the prompt or the breakpoint."
    if kind == "socket":
        return f"waits{at} on a socket" + f" to {blocker.name}" * bool(blocker.name), timeout
    if kind == "file":
        return f"waits{at} for the file system" + f" ({blocker.name})" * bool(
            blocker.name
        ), "Check the disk or the mount."
    if kind == "pipe":
        others = [holder for holder in blocker.holders if holder.pid != one.process.pid]
        held = (
            f" from {_named(others)}"
            if others
            else ", whose other end it holds itself" * bool(blocker.holders)
        )
        return f"waits{at} on a pipe{held}", timeout
    if kind == activities.SLEEP:
        return (
            f"sleeps{at}",
            f"{timeout} A long sleep looks the same, so watch for longer if it ends by itself.",
        )
    return f"waits{at}", timeout


def _named(processes: Iterable[Process]) -> str:
    names = (
        f"process {each.pid} ({each.name})" if each.pid else "another user's process" for each in processes
    )
    return " or ".join(list(dict.fromkeys(names))[:2])


def _own_threads(one: ProcessStats, *, stuck: bool = False) -> dict[str, Rows]:
    """Its other threads that are in the user's code. A stuck one never woke, or is at work."""
    figures = one.during(one.windows[-2:]).window.host_figures
    least_ns = thresholds.IDLE_CPU * figures.observed_ns
    waking = {
        row.tid for row in figures.threads if stuck and row.voluntary_switches and row.cpu_ns < least_ns
    }
    own = ((key, rows) for key, rows in one.threads.items() if rows.line and key[0] not in waking)
    return {f"thread {name or tid}": rows for (tid, name), rows in own}


def _threads(one: ProcessStats) -> list[str]:
    return [f"{name} is{rows.at}" for name, rows in _own_threads(one).items()][:_LISTED]


def _ended_helpers(stalled: Stalled) -> list[str]:
    if not stalled.rows.doing(activities.DATA, activities.LOCK):
        return []
    last_ns = end_unix_ns(stalled.during.windows[-1])
    ended = (one for one in stalled.job.helpers(stalled.whole) if one.windows[-1].ended)
    return [f"{who(one)} has ended" for one in ended if end_unix_ns(one.windows[-1]) < last_ns][-_LISTED:]
