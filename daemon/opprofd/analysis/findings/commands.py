"""The commands that findings suggest. Each is built here and stands in backticks, and a test runs them all."""

from opprofd.analysis.findings.evidence.process_stats import JobStats, ProcessStats


def opprofd_command(name: str, one: ProcessStats, job: JobStats, *flags: str) -> str:
    """It can be the subject of a sentence, also if there is no job left to run it on."""
    peers = (job.peers(one) if name != "dump" else []) or [one]  # `dump` takes one process
    pids = [str(peer.process.pid) for peer in peers if peer.host == one.host and peer.is_alive]
    if not pids:
        return f"opprofd's {' '.join((name, *flags))} on a running job"
    host = f" on {one.host}" if any(peer.host != one.host for peer in job.peers(one)) else ""
    return shell_command("opprofd", name, *pids, *flags) + host


def shell_command(*words: object) -> str:
    return f"`{' '.join(map(str, words))}`"
