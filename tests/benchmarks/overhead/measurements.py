"""Raw measurements, a line of JSON each, written as they are made."""

import contextlib
import json


class Measurements:
    def __init__(self, paths):
        """Reads those that are in `paths`, and adds to the last."""
        self._path = paths[-1]
        self._records = []
        for path in filter(lambda path: path.exists(), paths):
            for line in path.read_text().splitlines():
                with contextlib.suppress(json.JSONDecodeError):  # a run was killed as it wrote
                    self._records.append(json.loads(line))

    def add(self, kind, **fields):
        self._records.append({"kind": kind, **fields})
        with open(self._path, "a") as file:
            file.write("\n" + json.dumps(self._records[-1], separators=(",", ":")))

    def of(self, kind, **wanted):
        wanted["kind"] = kind
        return [record for record in self._records if wanted.items() <= record.items()]
