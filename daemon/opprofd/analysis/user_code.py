"""Telling the user's own lines from those of libraries, by paths alone, since the files may be elsewhere."""

import re
from functools import lru_cache

from opprofd.analysis.stacks import Frame, Stack

IMPORT_MACHINERY = "<frozen importlib."

_WELL_KNOWN = (
    r"torch(vision|audio|data|metrics)?|paddle|jax|jaxlib|flax|optax|orbax|numpy|scipy|pandas|sklearn|PIL|triton"
    r"|transformers|accelerate|datasets|deepspeed|lightning|lightning_\w+|pytorch_lightning|tensorflow|keras|ray"
    r"|horovod|hydra|absl|click|typer|fire|tqdm|wandb|joblib|IPython|ipykernel\w*|traitlets|tornado|_?pytest"
    r"|pluggy|debugpy|coverage|opprofd"
)
_INSTALLED = re.compile(r"/(?:site|dist)-packages/(?:[^/]+\.egg/)?([^/.]+)")
_STANDARD = re.compile(r"/lib(64)?/python\d\.\d+t?/|/python\d+t?\.zip/")
# A framework's checkout has no site-packages in its path, so it is known by its own layout. A folder of
# the user's that is merely called torch or jax has none of these in it.
_CHECKOUT = re.compile(
    r"/torch/(nn/(modules/|parallel/|utils/|functional\.py)|autograd/|optim/|distributed/|utils/(data/|_|checkpoint)"
    r"|multiprocessing/|amp/|cuda/|fx/|jit/|profiler/|_[a-z]\w*(/|\.py)|(functional|serialization|overrides)\.py)"
    r"|/python/paddle/|/jax/_src/|/optax/_src/|/flax/(linen|core|nnx)/|/numpy/_?core/"
    r"|/src/(transformers|accelerate|lightning|pytorch_lightning)/|/deepspeed/(runtime|comm)/"
)
# PyTorch's traces give a library's path from its package on. A user's `datasets` package is common, though.
_FROM_PACKAGE = re.compile(
    rf"(?!datasets/)({_WELL_KNOWN}|multiprocessing|concurrent|importlib|logging)/"
    r"|(threading|queue|runpy|contextlib|selectors|functools|typing|subprocess|copy|enum|abc|socket)\.py$"
)
_GENERATED = re.compile(r"^$|^<(?!stdin>|ipython-input|python-input)|/torchinductor_[^/]*/|/to_static_tmp/")
_OURS = re.compile(r"/opprofd/(agent|client/startup)/")
_CONSOLE_SCRIPT = re.compile(r"/bin/[^/.]+$")
_COMMAND_LINE_CODE = "<string>"


@lru_cache(maxsize=8192)
def is_user_file(file: str) -> bool:
    elsewhere = (_INSTALLED, _STANDARD, _CHECKOUT, _GENERATED, _OURS)
    return not _FROM_PACKAGE.match(file) and not any(pattern.search(file) for pattern in elsewhere)


def user_frame(stack: Stack) -> Frame | None:
    """The innermost frame that is the user's own."""
    own = user_frames(stack)
    return own[-1] if own else None


def user_frames(stack: Stack) -> Stack:
    """The user's own frames, outermost first.

    Where the job has no script, the user's code is the installed package that it was started in, or else the
    code given to `python -c`.
    """
    own = tuple(frame for frame in stack if is_user_file(frame.file))
    if not all(_CONSOLE_SCRIPT.search(frame.file) for frame in own):
        return own
    packages = [_installed_package(frame.file) for frame in stack]
    if entry := next(filter(None, packages), None):
        return tuple(frame for frame, package in zip(stack, packages, strict=True) if package == entry)
    if own or any(frame.file.endswith(("/spawn.py", "/forkserver.py", "_tracker.py")) for frame in stack[:2]):
        return own
    in_program = bool(stack) and (stack[0].file == _COMMAND_LINE_CODE)
    return tuple(frame for frame in stack if in_program and frame.file == _COMMAND_LINE_CODE)


def short_path(file: str) -> str:
    """A library's file from its package on, and any other as it is."""
    if installed := _INSTALLED.search(file):
        return file[installed.start(1) :]
    standard = _STANDARD.search(file)
    return file[standard.end() :] if standard else file


@lru_cache(maxsize=8192)
def _installed_package(file: str) -> str | None:
    """Unless it is a well-known library, which starts jobs but is not the user's."""
    match = _INSTALLED.search(file)
    return match[1] if match and not re.fullmatch(_WELL_KNOWN, match[1]) else None
