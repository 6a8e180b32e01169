"""The part of a training step that a stack is in, told from libraries' frames, never the user's names."""

from functools import lru_cache

from opprofd.analysis.classify.matching import meaning_of
from opprofd.analysis.classify.rules import Mark, Phase
from opprofd.analysis.classify.user_code import IMPORT_MACHINERY, is_user_file
from opprofd.analysis.window.stacks import Frame, Stack


@lru_cache(maxsize=2048)
def phase_of(stack: Stack) -> str:
    outermost = fallback = communication = None
    for frame in own_frames(stack):
        if frame.function == "<module>" and _is_being_imported(frame, stack):
            break
        meaning = meaning_of(frame.file, frame.function)
        if meaning.phase == Phase.COMMUNICATION:
            communication = meaning.phase
        else:
            outermost, fallback = outermost or meaning.phase, meaning.fallback_phase or fallback
    # A collective is communication wherever it is called from, except as a part of saving or loading.
    if outermost in (Phase.CHECKPOINT, Phase.DATA):
        return outermost
    return communication or outermost or fallback or Phase.OTHER


def own_frames(stack: Stack) -> Stack:
    """Without those that a forked process inherited, which show what its parent was doing at the time."""
    for depth in range(len(stack) - 1, 0, -1):
        if Mark.PROCESS_START in meaning_of(stack[depth].file, stack[depth].function).marks:
            return stack[depth:]
    return stack


def _is_being_imported(module: Frame, stack: Stack) -> bool:
    """Importing torch.optim is no optimizer step. The user's module may well train as it is imported."""
    if is_user_file(module.file):
        return False
    depth = stack.index(module)
    return depth > 0 and stack[depth - 1].file.startswith(IMPORT_MACHINERY)
