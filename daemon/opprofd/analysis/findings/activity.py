"""What a thread is doing, judged from its library frames. The names of the user's functions play no part."""

import re
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from opprofd.analysis.phases import own_frames, phase_of
from opprofd.analysis.stacks import Frame, Stack
from opprofd.analysis.user_code import user_frames


class Activity(Enum):
    COMPILE = auto()
    CHECKPOINT = auto()
    COLLECTIVE = auto()
    GPU_SYNC = auto()
    WORKER_WAIT = auto()
    """A data loader waits for its workers."""
    QUEUE_WAIT = auto()
    """For a queue, a pipe, a future or a pool."""
    LOCK_WAIT = auto()
    """For an event, a condition, a barrier, a thread or a process."""
    LOADING = auto()
    FRAMEWORK = auto()
    PROFILER = auto()
    """Our own agent's work, for which no line of the user's is to blame."""
    PLAIN = auto()
    """In the user's code, or a library that is no framework. Calls of C functions look like this too."""


WAITS = (Activity.WORKER_WAIT, Activity.QUEUE_WAIT, Activity.LOCK_WAIT)
MODEL_PHASES = ("forward", "backward", "optimizer")


class Site(NamedTuple):
    """A stack, reduced to what findings ask of it."""

    activity: Activity
    phase: str
    path: Stack
    """The user's own frames, outermost first."""
    call: Frame | None
    """The innermost frame, unless that is the user's."""

    @property
    def line(self) -> Frame | None:
        return self.path[-1] if self.path else None

    @property
    def in_engine(self) -> bool:
        """In a backward pass, and not in a hook of the user's."""
        return self.phase == "backward" and self.activity is Activity.FRAMEWORK


# Each is matched against "file:function" of library frames.
_COMPILE = re.compile(
    r"/torch/(_inductor/compile_fx|_dynamo/convert_frame|utils/cpp_extension|jit/_(script|trace))\.py:"
    r"|/triton/(compiler/|runtime/autotuner\.py:_bench)|/jax/_src/compiler\.py:"
    r"|^<frozen importlib\._bootstrap>:_find_and_load$"
)
_CHECKPOINT = re.compile(r"/pickle\.py:dump|/joblib/numpy_pickle\.py:dump")
_COLLECTIVE = re.compile(
    r"/torch/distributed/(distributed_c10d|rendezvous)\.py:|/paddle/distributed/communication/"
    r"|/torch/nn/parallel/distributed\.py:_(sync_\w*buffers|distributed_broadcast)"
)
_GPU_SYNC = re.compile(r"/(torch/cuda|paddle/device)/[\w/]+\.py:synchronize$|/jax/.*:block_until_ready$")
_QUEUE_WAIT = re.compile(
    r"/queues?\.py:(get|put)$|/multiprocessing/(connection\.py:(_?recv|_?poll|wait)|pool\.py:(get|next|wait)$)"
    r"|/concurrent/futures/(_base\.py:(result|wait|as_completed)|thread\.py:_worker)$"
    r"|/paddle/(io|fluid)/dataloader/dataloader_iter\.py:__next__$"
)
_LOCK_WAIT = re.compile(
    r"/(threading|multiprocessing/(synchronize|process|popen_fork)|subprocess)\.py:"
    r"(_?wait\w*|join|acquire|__enter__|poll|_try_wait|_?communicate)$"
)
_LOADING = re.compile(
    r"/(PIL|cv2|imageio|skimage|albumentations|torchvision/(io|transforms|datasets)|torchaudio|soundfile|librosa"
    r"|h5py|zarr|lmdb|pyarrow|datasets|webdataset|tokenizers|pandas/io|fsspec|json/decoder\.py)[/:]"
    r"|/transformers/tokenization_|/numpy/lib/_?npyio(_impl)?\.py:(load|genfromtxt|__getitem__)"
    r"|/torch/serialization\.py:load$|/(gzip|bz2|lzma|tarfile|zipfile(/__init__)?)\.py:read|/csv\.py:__next__"
)
_FRAMEWORK = re.compile(r"/(torch|paddle|jax|jaxlib|flax|optax|numpy|scipy|triton)/|/torchinductor_")
# Python's own protocols for handing out items, whatever the class is called.
_ITEM_PROTOCOL = {"__getitem__", "__getitems__", "__iter__", "__next__"}
_AGENT = "/opprofd/agent/"
_COMPREHENSIONS = {"<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>"}


@lru_cache(maxsize=1024)
def classify(stack: Stack) -> Site:
    stack = own_frames(stack)
    users = set(user_frames(stack))
    names = [None if frame in users else f"{frame.file}:{_bare(frame.function)}" for frame in stack]
    own = [index for index, name in enumerate(names) if name is None]
    called = own[-1] + 1 if own else 0
    agent = next((index for index in range(called, len(stack)) if _AGENT in stack[index].file), None)
    if agent is not None and phase_of(stack[agent:]) == "other":
        return Site(Activity.PROFILER, phase_of(stack), (), None)
    path = tuple(stack[index] for index in own if _bare(stack[index].function) not in _COMPREHENSIONS)
    phase = phase_of(stack)
    activity = _activity([name for name in names if name], [name for name in names[called:] if name], phase)
    hands_out_items = any(_bare(frame.function) in _ITEM_PROTOCOL for frame in path)
    if activity in (Activity.PLAIN, Activity.FRAMEWORK) and phase == "other" and hands_out_items:
        activity = Activity.LOADING
    return Site(activity, phase, path, stack[-1] if called < len(stack) else None)


def _activity(library: list[str], called: list[str], phase: str) -> Activity:
    anywhere = {_activity_of_frame(name) for name in library}
    below = {_activity_of_frame(name) for name in called}
    if Activity.COMPILE in anywhere:
        return Activity.COMPILE
    if Activity.COLLECTIVE in below or phase == "communication":
        return Activity.COLLECTIVE
    if Activity.CHECKPOINT in anywhere or phase == "checkpoint":
        return Activity.CHECKPOINT
    # A pool's thread has its idle frame on the stack while it works, too.
    if Activity.QUEUE_WAIT in below and called and _activity_of_frame(called[-1]) in _WAITING_LEAVES:
        return Activity.WORKER_WAIT if phase == "data" else Activity.QUEUE_WAIT
    if phase == "data" or (Activity.LOADING in anywhere and phase == "other"):
        return Activity.LOADING
    ranked = (Activity.GPU_SYNC, Activity.LOCK_WAIT, Activity.FRAMEWORK)
    return next((activity for activity in ranked if activity in below), Activity.PLAIN)


_WAITING_LEAVES = (Activity.QUEUE_WAIT, Activity.LOCK_WAIT, Activity.PLAIN)
_PATTERNS = (
    (_COMPILE, Activity.COMPILE),
    (_CHECKPOINT, Activity.CHECKPOINT),
    (_COLLECTIVE, Activity.COLLECTIVE),
    (_GPU_SYNC, Activity.GPU_SYNC),
    (_QUEUE_WAIT, Activity.QUEUE_WAIT),
    (_LOCK_WAIT, Activity.LOCK_WAIT),
    (_LOADING, Activity.LOADING),
    (_FRAMEWORK, Activity.FRAMEWORK),
)


@lru_cache(maxsize=4096)
def _activity_of_frame(name: str) -> Activity:
    return next((activity for pattern, activity in _PATTERNS if pattern.search(name)), Activity.PLAIN)


def _bare(function: str) -> str:
    return function.rpartition(".")[2]
