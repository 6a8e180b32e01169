"""The part of opprofd that runs inside the job: standard library only, Python 3.8 syntax.

It is loaded under a private name, often from memory, so every import within it is relative.
"""


def start(method: str, follow_forks: bool = False) -> None:
    """Makes this process reachable by a daemon, unless it is already. `method` says how we got here."""
    from . import lifecycle

    lifecycle.start(method, follow_forks)


def stop() -> None:
    """For the job's exit."""
    from . import lifecycle

    lifecycle.stop()
