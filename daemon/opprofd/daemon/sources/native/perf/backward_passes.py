"""When one thread's backward passes began, for the estimate of the step time."""

from opprofd.analysis.classify.labels import AUTOGRAD, Label, LabelKind
from opprofd.daemon.sources.native.unwind.walk import NativeStack
from opprofd.protos.v1.native_pb2 import BackwardPass

_ENGINE = Label(LabelKind.AREA, AUTOGRAD)
# A thread that mostly sleeps may get no sample between two brief passes.
_BRIEF_SAMPLES = 2
_APART_PERIODS = 4


class BackwardPasses:
    def __init__(self, ended: list[BackwardPass]) -> None:
        self._ended = ended
        self._current: BackwardPass | None = None
        self._last_ns = 0
        # A thread of the engine's own, as for a GPU, never leaves it, so its passes cannot be told apart.
        self._leaves_engine = False

    def add(self, stack: NativeStack, time_ns: int, period_ns: int) -> None:
        inside = _ENGINE in stack.labels
        if not inside and not stack.whole:
            return
        self._leaves_engine |= not inside
        if self._current is not None:
            apart = time_ns - self._last_ns > _APART_PERIODS * period_ns
            if not inside or (apart and self._current.samples <= _BRIEF_SAMPLES):
                self._ended.append(self._current)
                self._current = None
        # After a wait for other ranks the engine tidies up, which begins no pass.
        if self._current is None and inside and self._leaves_engine and _runs_a_node(stack):
            self._current = BackwardPass(start_ns=time_ns, period_ns=period_ns)
        if self._current is not None:
            self._current.samples += 1
        self._last_ns = time_ns


def _runs_a_node(stack: NativeStack) -> bool:
    return any(
        label.kind == LabelKind.OPERATOR and ("Backward" in label.name or label.name.endswith("_grad"))
        for label in stack.labels
    )
