"""Counters for a bounded, changing set of names, none of which ever falls."""

from collections.abc import Mapping

from opprofd.analysis.window import OTHER

MAX_SHOWN = 50
_MAX_REMEMBERED = 1000
_DECAY = 0.9
_TAKEOVER = 2


class TopNames:
    """Decides which names have a series of their own; the rest count as "(other)".

    When all places are taken, a name that now weighs twice as much as the lightest takes its place. The
    loser's series ends, and its counter is kept in case it comes back.
    """

    def __init__(self) -> None:
        self._weights: dict[str, float] = {}
        self._ever_shown: set[str] = set()

    def shows(self, name: str) -> bool:
        return name == OTHER or name in self._weights

    def admit(self, weights: Mapping[str, float]) -> dict[str, str]:
        """The label under which each name of one window is to be counted."""
        for name in self._weights:
            self._weights[name] = _DECAY * self._weights[name] + (1 - _DECAY) * weights.get(name, 0)
        for name in sorted(weights, key=weights.__getitem__, reverse=True):
            if self.shows(name) or (
                name not in self._ever_shown and len(self._ever_shown) >= _MAX_REMEMBERED
            ):
                continue
            if len(self._weights) >= MAX_SHOWN:
                lightest = min(self._weights, key=self._weights.__getitem__)
                if weights[name] <= _TAKEOVER * self._weights[lightest]:
                    break
                del self._weights[lightest]
            self._weights[name] = weights[name]
            self._ever_shown.add(name)
        return {name: name if self.shows(name) else OTHER for name in weights}
