"""The part of a training step that a stack is in, told from libraries' frames, never the user's names."""

from functools import lru_cache

from opprofd.analysis.classify.agent import TRACING
from opprofd.analysis.classify.matching import meaning_of
from opprofd.analysis.classify.rules import Mark, Phase
from opprofd.analysis.classify.user_code import IMPORT_MACHINERY, is_user_file
from opprofd.analysis.window.stacks import Frame, Stack


def phase_of(stack: Stack) -> str:
    """Our own tracing is no part of the step in which it happens to run."""
    if stack[-1:] == (TRACING,):
        return Phase.OTHER
    inner, evaluating = _phases(stack)
    return in_evaluation(inner) if evaluating else inner


def inner_phase_of(stack: Stack) -> str:
    """The same, but an evaluation too is told apart into its data, forward passes and communication."""
    return _phases(stack)[0]


def in_evaluation(inner_phase: str) -> str:
    """Lightning saves its checkpoints from the evaluation loop."""
    return inner_phase if inner_phase in (Phase.COMPILE, Phase.CHECKPOINT) else Phase.EVALUATION


@lru_cache(maxsize=2048)
def _phases(stack: Stack) -> tuple[str, bool]:
    outermost = fallback = communication = None
    evaluating = False
    for frame in own_frames(stack):
        if _starts_import(frame, stack):
            fallback = None  # making an optimizer imports the whole compiler
            break
        meaning = meaning_of(frame.file, frame.function)
        if meaning.phase == Phase.COMPILE:
            return Phase.COMPILE, evaluating
        if meaning.phase == Phase.EVALUATION:
            evaluating = True
        elif meaning.phase == Phase.COMMUNICATION:
            communication = meaning.phase
        else:
            outermost, fallback = outermost or meaning.phase, meaning.fallback_phase or fallback
    # A collective is communication wherever it is called from, except as a part of saving or loading.
    if outermost in (Phase.CHECKPOINT, Phase.DATA):
        return outermost, evaluating
    return communication or outermost or fallback or Phase.OTHER, evaluating


def without_gradients(stack: Stack) -> tuple[str, str] | None:
    """The file and name of the outermost function of the user's under such a decorator, if outside any phase."""
    for depth, frame in enumerate(stack[:-1]):
        meaning, called = meaning_of(frame.file, frame.function), stack[depth + 1]
        if meaning.phase or meaning.fallback_phase:
            break
        if Mark.GRADIENT_MODE in meaning.marks and is_user_file(called.file):
            return called.file, called.function
    return None


def own_frames(stack: Stack) -> Stack:
    """Without those that a forked process inherited, which show what its parent was doing at the time."""
    for depth in range(len(stack) - 1, 0, -1):
        if Mark.PROCESS_START in meaning_of(stack[depth].file, stack[depth].function).marks:
            return stack[depth:]
    return stack


def _starts_import(frame: Frame, stack: Stack) -> bool:
    """Importing torch.optim is no optimizer step. The user's module may well train as it is imported."""
    if frame.file.startswith(IMPORT_MACHINERY):  # which may still be looking for the module
        return all(later.function != "<module>" for later in stack[stack.index(frame) :])
    if frame.function != "<module>" or is_user_file(frame.file):
        return False
    depth = stack.index(frame)
    return depth > 0 and stack[depth - 1].file.startswith(IMPORT_MACHINERY)
