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
    """Writes to stderr and to `path`. Without one it is silent: a private daemon's only caller is its owner."""

    def __init__(self, path: Path | None = None) -> None:
        self._handlers: list[logging.Handler] = []
        if path is not None:
            self._handlers = [
                logging.StreamHandler(sys.stderr),
                _AuditFile(path, maxBytes=_FILE_BYTES, backupCount=3),
            ]

    def record(self, action: str, who: str, **details: object) -> None:
        line = json.dumps({"audit": action, "time": iso_time(now_ns()), "who": who, **details})
        for handler in self._handlers:
            handler.handle(logging.makeLogRecord({"msg": line}))
