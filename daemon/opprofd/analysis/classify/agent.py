"""Keeping the tracing agent's own code out of the job's stacks."""

from opprofd.analysis.window.stacks import Frame, Stack

TRACING = Frame("(opprofd tracing)", "", 0)
AGENT_FOLDER = "/opprofd/agent/"
_THREAD_FILE = AGENT_FOLDER + "lifecycle.py"
_WRAPPER_FILE = "<frozen opprofd"  # the start of the name in agent/tracing/hooks/patches.py


def is_agent_thread(stack: Stack) -> bool:
    return bool(stack) and stack[0].file.endswith(_THREAD_FILE)


def without_agent(stack: Stack) -> Stack:
    """Wrappers go. A hook and all that it calls become one frame, since the job did lose that time."""
    kept: list[Frame] = []
    for frame in stack:
        if AGENT_FOLDER in frame.file:
            return (*kept, TRACING)
        if not frame.file.startswith(_WRAPPER_FILE):
            kept.append(frame)
    return tuple(kept)
