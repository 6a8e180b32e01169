"""Asking the daemons for verdicts again and again, and logging which of them come and go."""

import logging
import threading
import time

from opprofd.cli.job_metrics.board import Board
from opprofd.cli.output import warn
from opprofd.client import Fleet
from opprofd.client.fleet.following import REFUSALS
from opprofd.client.verdicts import Judged, judge_jobs
from opprofd.common.errors import OpprofdError

log = logging.getLogger(__name__)

PERIOD_S = 10
_RESCAN_S = 30
_AFTER_REFUSAL_S = 300
"""The daemon logs each one. Yet it may be upgraded, or learn our token."""


class Rounds:
    def __init__(self, fleet: Fleet, job: str, board: Board, stop: threading.Event) -> None:
        self._fleet, self._job, self._board, self._stop = fleet, job, board, stop
        self._errors: dict[str, OpprofdError] = {}
        self._scanned_s = self._retried_s = time.monotonic()

    def run(self) -> None:
        while not self._stop.is_set():
            began_s, cpu_s = time.monotonic(), time.thread_time()
            try:
                self._judge()
            except Exception:  # the board grows stale, and says so
                if not self._stop.is_set():  # or it is only that the connections were closed
                    log.exception("a round of verdicts failed")
            # With very many jobs the rounds grow rarer, so that scrapes are still answered.
            self._stop.wait(began_s + max(PERIOD_S, 2 * (time.thread_time() - cpu_s)) - time.monotonic())

    def _judge(self) -> None:
        now_s = time.monotonic()
        if now_s >= self._scanned_s + _RESCAN_S:
            self._scanned_s = now_s
            self._fleet.rescan()
        clients = {node.client.address: node.client for node in self._fleet.nodes}
        refused: dict[str, OpprofdError] = {
            address: error
            for address, error in self._errors.items()
            if address in clients and isinstance(error, REFUSALS)
        }
        if now_s >= self._retried_s + _AFTER_REFUSAL_S:
            self._retried_s, refused = now_s, {}
        jobs, errors = judge_jobs(
            [clients[address] for address in clients if address not in refused], self._job
        )
        if self._stop.is_set():
            return
        errors |= refused
        self._board.update(clients, Judged(jobs, errors))
        for address in clients:
            earlier, error = self._errors.get(address), errors.get(address)
            if error and not (earlier and earlier.cause == error.cause):
                warn(f"{address} is down: {error}")
            elif earlier and not error:
                warn(f"{address} is back")
        self._errors = errors
