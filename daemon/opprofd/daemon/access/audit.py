"""A line of JSON for each attach, trace and detach, and for each refusal."""

import json
import logging
import logging.handlers
import sys
from pathlib import Path

from opprofd.analysis.report.document import iso_time
from opprofd.daemon.sources.base import now_ns

_FILE_BYTES = 10 * 2**20


class _AuditFile(logging.handlers.RotatingFileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """On a full disk the line has still gone to stderr."""


class Audit:
    """Writes to stderr and to files in `folder`.

    Without one it is silent: a private daemon's only caller is its owner.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self._actions = _handlers(folder / "audit.log") if folder else []
        # Anyone can cause a refusal, and so must not be able to push an action out of the files that way.
        self._refusals = _handlers(folder / "refusals.log") if folder else []

    def record(self, action: str, who: str, **details: object) -> None:
        _write(self._actions, action, who, details)

    def refused(self, who: str, call: str, reason: str) -> None:
        _write(self._refusals, "refused", who, {"call": call, "reason": reason})


def _handlers(path: Path) -> list[logging.Handler]:
    return [logging.StreamHandler(sys.stderr), _AuditFile(path, maxBytes=_FILE_BYTES, backupCount=3)]


def _write(handlers: list[logging.Handler], action: str, who: str, details: dict[str, object]) -> None:
    line = json.dumps({"audit": action, "time": iso_time(now_ns()), "who": who, **details})
    for handler in handlers:
        handler.handle(logging.makeLogRecord({"msg": line}))
