"""Reading what py-spy writes: speedscope files from `record`, and JSON from `dump`."""

import re
from typing import NamedTuple, TypeVar

import msgspec

from opprofd.analysis.classify.agent import is_agent_thread, without_agent
from opprofd.analysis.window.stacks import Frame, Stack
from opprofd.common.errors import OpprofdError

MOST_FRAMES = 256
_CUT = Frame("(frames left out)", "", 0)
_THREAD_FRAME = re.compile(r"thread \((0x[0-9A-Fa-f]{1,16}|[0-9]{1,10})\)(?:: (.*))?", re.DOTALL)
_Document = TypeVar("_Document")


class ThreadKey(NamedTuple):
    """A thread as py-spy knows it."""

    native_id: int
    """The kernel's id in the job's own PID namespace. Python keeps it from 3.11 on; else 0."""
    pthread: int
    name: str


class ThreadSamples(NamedTuple):
    key: ThreadKey
    stacks: list[Stack]
    """Each distinct stack once."""
    series: list[int]
    """The samples in turn, as indices into `stacks`."""


class ThreadSnapshot(NamedTuple):
    key: ThreadKey
    holds_gil: bool
    stack: Stack


class _RecordedFrame(msgspec.Struct, gc=False):
    name: str
    file: str | None = None
    line: int | None = None


class _Shared(msgspec.Struct):
    frames: list[_RecordedFrame]


class _Profile(msgspec.Struct):
    samples: list[msgspec.Raw]  # most repeat, so each is decoded only the first time


class _Speedscope(msgspec.Struct):
    profiles: list[_Profile]
    shared: _Shared


class _DumpedFrame(msgspec.Struct, gc=False):
    name: str
    filename: str
    line: int


class _DumpedThread(msgspec.Struct):
    thread_id: int
    owns_gil: bool
    frames: list[_DumpedFrame]
    thread_name: str | None = None
    os_thread_id: int | None = None


def parse_record(data: bytes) -> list[ThreadSamples]:
    """A profile may hold several threads in turn, so they are told apart by each sample's first frame."""
    document = _decode(data, _Speedscope)
    frames = [Frame(frame.name, frame.file or "", frame.line or 0) for frame in document.shared.frames]
    threads: dict[int, ThreadSamples] = {}
    agents: set[int] = set()
    seen: dict[bytes, tuple[list[int], int]] = {}
    for profile in document.profiles:
        for sample in map(bytes, profile.samples):
            if sample not in seen:
                indices = _decode(sample, list[int])
                if not indices or min(indices) < 0 or max(indices) >= len(frames):
                    raise _unreadable()
                if indices[0] not in threads:
                    threads[indices[0]] = ThreadSamples(_thread_key(frames[indices[0]].function), [], [])
                thread = threads[indices[0]]
                seen[sample] = (thread.series, len(thread.stacks))
                stack = tuple(map(frames.__getitem__, indices[1:]))
                if is_agent_thread(stack):
                    agents.add(indices[0])
                thread.stacks.append(as_recorded(stack))
            series, index = seen[sample]
            series.append(index)
    return [thread for label, thread in threads.items() if label not in agents]


def parse_dump(data: bytes) -> list[ThreadSnapshot]:
    threads = [
        (thread, tuple(Frame(frame.name, frame.filename, frame.line) for frame in reversed(thread.frames)))
        for thread in _decode(data, list[_DumpedThread])
    ]
    return [
        ThreadSnapshot(
            ThreadKey(thread.os_thread_id or 0, thread.thread_id, thread.thread_name or ""),
            thread.owns_gil,
            as_recorded(stack),
        )
        for thread, stack in threads
        if not is_agent_thread(stack)
    ]


def _thread_key(label: str) -> ThreadKey:
    match = _THREAD_FRAME.fullmatch(label)
    if match is None:
        return ThreadKey(0, 0, label)
    if match[1].startswith("0x"):
        return ThreadKey(0, int(match[1], 16), match[2] or "")
    return ThreadKey(int(match[1]), 0, match[2] or "")


def as_recorded(stack: Stack) -> Stack:
    """Without the agent's frames, and of bounded length."""
    stack, half = without_agent(stack), MOST_FRAMES // 2
    return stack if len(stack) <= MOST_FRAMES else (*stack[: half - 1], _CUT, *stack[-half:])


def _decode(data: bytes, shape: type[_Document]) -> _Document:
    try:
        try:
            return msgspec.json.decode(data, type=shape)
        except UnicodeDecodeError:  # py-spy passes on a string's bytes as it read them, torn or not
            return msgspec.json.decode(data.decode(errors="replace"), type=shape)
    except (msgspec.MsgspecError, RecursionError):
        raise _unreadable() from None


def _unreadable() -> OpprofdError:
    return OpprofdError("py-spy wrote something that cannot be read", "install py-spy 0.4.3 or later")
