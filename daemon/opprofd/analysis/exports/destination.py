"""Where an export goes: a file that appears whole or not at all, or a stream."""

import contextlib
import gzip
import os
import secrets
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO, cast

from opprofd.common.errors import OpprofdError, UsageError

STDOUT = Path("-")
_GZIP_LEVEL = 5


def check_destination(path: Path, overwrite: bool) -> None:
    if is_stream(path):
        return
    if path.is_dir():
        raise UsageError(f"{path} is a folder", "give the export a file name")
    if os.path.lexists(path) and not overwrite:
        raise UsageError(f"{path} already exists", "choose another name, or add --overwrite")
    if not path.parent.is_dir():
        raise UsageError(f"there is no folder {path.parent}", "make it first")


@contextlib.contextmanager
def open_destination(
    path: Path, overwrite: bool, compress: bool, is_private: bool = False
) -> Iterator[BinaryIO]:
    check_destination(path, overwrite)
    try:
        with contextlib.ExitStack() as stack:
            if path == STDOUT:
                file = sys.stdout.buffer
                stack.callback(file.flush)
            else:
                file = stack.enter_context(
                    path.open("wb") if is_stream(path) else _whole_file(path, overwrite, is_private)
                )
            if compress:
                file = cast(
                    BinaryIO, stack.enter_context(gzip.GzipFile("", "wb", _GZIP_LEVEL, file, mtime=0))
                )
            yield file
    except BrokenPipeError:
        raise
    except OSError as error:
        remedy = "check the folder's permissions and free space"
        raise OpprofdError(f"cannot write {path}: {error.strerror or error}", remedy) from None


def is_stream(path: Path) -> bool:
    return path == STDOUT or path.is_fifo() or path.is_char_device()


@contextlib.contextmanager
def _whole_file(path: Path, overwrite: bool, is_private: bool) -> Iterator[BinaryIO]:
    final = Path(os.path.realpath(path))
    draft = final.with_name(f".opprofd-{secrets.token_hex(6)}")
    try:
        with open(draft, "xb", opener=partial(os.open, mode=0o600 if is_private else 0o666)) as file:
            with contextlib.suppress(FileNotFoundError):  # a private file stays private
                os.chmod(draft, final.stat().st_mode & 0o777)
            yield file
        check_destination(path, overwrite)  # writing may have taken minutes
        draft.replace(final)
    finally:
        draft.unlink(missing_ok=True)
