"""Ctrl-C and the other signals that ask a command to stop."""

import contextlib
import signal
from collections.abc import Iterator


class Interruptions:
    """Counts requests to stop. The first ends profiling in order; the second stops waiting for that."""

    def __init__(self) -> None:
        self.count = 0

    def add(self, *_: object) -> None:
        self.count += 1

    @contextlib.contextmanager
    def from_signals(self) -> Iterator["Interruptions"]:
        numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
        # nohup asked for hang-ups to be ignored.
        numbers = [n for n in numbers if n.name != "SIGHUP" or signal.getsignal(n) != signal.SIG_IGN]
        earlier = [signal.signal(number, self.add) for number in numbers]
        try:
            yield self
        finally:
            for number, handler in zip(numbers, earlier, strict=True):
                signal.signal(number, handler)
