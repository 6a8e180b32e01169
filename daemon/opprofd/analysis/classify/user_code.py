"""Telling the user's own lines from those of libraries, by paths alone, since the files may be elsewhere."""

import re
from functools import lru_cache

from opprofd.analysis.classify.matching import is_marked, meaning_of
from opprofd.analysis.classify.rules import PACKAGE, Mark
from opprofd.analysis.window.stacks import Frame, Stack

IMPORT_MACHINERY = "<frozen importlib."

_INSTALLED = re.compile(r"/(?:site|dist)-packages/(?:[^/]+\.egg/)?([^/.]+)")
_STANDARD = re.compile(r"/lib(64)?/python\d\.\d+t?/|/python\d+t?\.zip/")
# PyTorch's traces give a library's path from its package on.
_STANDARD_FROM_PACKAGE = re.compile(
    r"^(multiprocessing|concurrent|importlib|logging)/"
    r"|^(threading|queue|runpy|contextlib|selectors|functools|typing|subprocess|copy|enum|abc|socket)\.py$"
    r"|^(inspect|dataclasses|warnings|weakref)\.py$"
)
# From Python 3.13, a class's call has a frame of its own whose file is `__init__`.
_GENERATED = re.compile(r"^$|^__init__$|^<(?!stdin>|ipython-input|python-input)")
_CONSOLE_SCRIPT = re.compile(r"/bin/[^/.]+$")
_COMMAND_LINE_CODE = "<string>"


@lru_cache(maxsize=8192)
def is_user_file(file: str) -> bool:
    """A framework's checkout is known by its layout, which a folder that is merely called torch lacks."""
    if any(pattern.search(file) for pattern in (_INSTALLED, _STANDARD, _STANDARD_FROM_PACKAGE, _GENERATED)):
        return False
    package, _, inside = file.partition("/")
    from_package = inside and package != "datasets" and _is_well_known(package)  # users often have a datasets
    return not from_package and Mark.LIBRARY not in meaning_of(file).marks


@lru_cache(maxsize=8192)
def is_package_file(file: str) -> bool:
    """Neither the user's own nor Python's."""
    pythons = any(pattern.search(file) for pattern in (_STANDARD, _STANDARD_FROM_PACKAGE, _GENERATED))
    return bool(_INSTALLED.search(file)) or not (pythons or is_user_file(file))


@lru_cache(maxsize=4096)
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
    if own or is_marked(Mark.SPAWNED, *stack[:2]):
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
def package_of(file: str) -> str | None:
    """The installed package that a file is a part of."""
    installed = _INSTALLED.search(file)
    return installed[1] if installed else None


@lru_cache(maxsize=8192)
def _installed_package(file: str) -> str | None:
    """Unless it is a well-known library, which starts jobs but is not the user's."""
    match = _INSTALLED.search(file)
    return match[1] if match and not _is_well_known(match[1]) else None


def _is_well_known(package: str) -> bool:
    return Mark.LIBRARY in meaning_of(PACKAGE, package).marks
