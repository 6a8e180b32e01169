"""The live screen's breakdowns. Their cost grows with the profile, while their shares move less and less."""

from opprofd.analysis.breakdown import Row, breakdown_of
from opprofd.analysis.window import ProcessKey, process_key
from opprofd.protos.v1.window_pb2 import Window

_MOST_GROWTH = 1.1


class RecentBreakdowns:
    """Works a process's breakdown out anew once its profile has grown by a tenth."""

    def __init__(self) -> None:
        self._kept: dict[ProcessKey, tuple[int, list[Row]]] = {}

    def of(self, total: Window) -> list[Row]:
        key = process_key(total)
        if key not in self._kept or total.duration_ns > _MOST_GROWTH * self._kept[key][0]:
            self._kept[key] = total.duration_ns, breakdown_of(total)
        return self._kept[key][1]

    def keep_only(self, totals: list[Window]) -> None:
        self._kept = {key: self._kept[key] for key in map(process_key, totals) if key in self._kept}
