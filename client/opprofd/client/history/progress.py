"""How far a read of several nodes has come."""

import threading
from collections import defaultdict
from collections.abc import Callable

Progress = Callable[[str, float], None]
"""Is told what is being read, and the share of it that has come. That is 1 at the end. Any thread may call it."""


class Shares:
    """Each node counts alike."""

    def __init__(self, progress: Progress | None) -> None:
        self.nodes = 1
        self._progress = progress
        self._lock = threading.Lock()
        self._shares: dict[str, dict[str, float]] = defaultdict(dict)

    def tell(self, what: str, address: str, share: float) -> None:
        if self._progress is None:
            return
        with self._lock:
            self._shares[what][address] = min(max(share, 0.0), 1.0)
            whole = sum(self._shares[what].values()) / self.nodes
            if whole >= 1:
                del self._shares[what]
            self._progress(what, whole)
