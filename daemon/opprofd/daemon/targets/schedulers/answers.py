"""Questions to a scheduler, asked on a thread of their own, so that sampling never waits for one."""

import logging
import math
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, NamedTuple, TypeVar

from opprofd.common.errors import OpprofdError

log = logging.getLogger(__name__)

Question = TypeVar("Question", bound=Hashable)

_MOST_ANSWERS = 4096
_RETRY_S = 10.0


class _Answer(NamedTuple):
    text: str | None = None
    stale_at: float = math.inf


class Answers(Generic[Question]):
    """Each question is asked once, unless `ask` raises."""

    def __init__(self, ask: Callable[[Question], str], retry_s: float = _RETRY_S) -> None:
        self._ask, self._retry_s = ask, retry_s
        self._lock = threading.Lock()
        self._answers: dict[Question, _Answer] = {}
        self._thread = ThreadPoolExecutor(1, "scheduler")
        self._logged = ""

    def get(self, question: Question) -> str | None:
        """None until the answer has come."""
        with self._lock:
            answer = self._answers.get(question)
            if answer is None or answer.stale_at < time.monotonic():
                if len(self._answers) >= _MOST_ANSWERS:
                    del self._answers[next(iter(self._answers))]
                answer = self._answers[question] = _Answer()
                self._thread.submit(self._find, question)
        return answer.text

    def _find(self, question: Question) -> None:
        try:
            answer = _Answer(self._ask(question))
        except OpprofdError as error:
            answer = _Answer(stale_at=time.monotonic() + self._retry_s)
            if str(error) != self._logged:
                self._logged = str(error)
                log.warning("%s", error)
        with self._lock:
            self._answers[question] = answer
