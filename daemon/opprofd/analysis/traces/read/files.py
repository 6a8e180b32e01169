"""A trace file's text, chunk by chunk: plain or gzipped, in any Unicode encoding, within stated limits."""

import codecs
import gzip
import os
import stat
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from opprofd.common.errors import DeniedError, LimitError, NotFoundError, OpprofdError

CHUNK_BYTES = 2**17
MAX_TEXT_BYTES = 8 * 2**30
MAX_EXPANSION = 200
"""Real traces shrink 10 to 40 times under gzip."""

TRACE_FEWER_STEPS = "trace fewer steps, or without Python stacks"
_FREE_EXPANSION_BYTES = 32 * 2**20
_GZIP_MAGIC = b"\x1f\x8b"
_BOMS = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


def open_regular(path: str | os.PathLike[str]) -> BinaryIO:
    try:
        descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0))
    except FileNotFoundError:
        raise NotFoundError(f"{path} does not exist", "check the path") from None
    except PermissionError:
        raise DeniedError(f"{path} may not be read by this user", "ask its owner for a copy") from None
    except OSError as error:
        raise OpprofdError(f"{path} cannot be opened: {error.strerror}", "check the path") from None
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OpprofdError(f"{path} is not a regular file", "name the trace files themselves")
    return os.fdopen(descriptor, "rb")


class Text:
    """Iterates over UTF-8 chunks. Where compressed data is cut off or corrupt, it ends and sets `broken`."""

    def __init__(self, file: BinaryIO, name: str, max_bytes: int = MAX_TEXT_BYTES) -> None:
        self.name = name
        self.broken = False
        self._file = file
        self._max_bytes = max_bytes

    def __iter__(self) -> Iterator[bytes]:
        chunks = self._inflated()
        first = next(chunks, b"")
        encoding = next((name for bom, name in _BOMS.items() if first.startswith(bom)), None)
        if encoding is None:
            yield first
            yield from chunks
            return
        decode = codecs.getincrementaldecoder(encoding)("replace").decode
        yield decode(first).encode()
        yield from (decode(chunk).encode() for chunk in chunks)

    def _inflated(self) -> Iterator[bytes]:
        file = self._file
        try:
            if file.seek(0, os.SEEK_END) > self._max_bytes:
                raise self._too_large()
            file.seek(0)
            compressed = file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
            file.seek(0)
            total = 0
            for chunk in self._gunzip() if compressed else iter(lambda: file.read(CHUNK_BYTES), b""):
                total += len(chunk)
                if total > self._max_bytes:
                    raise self._too_large()
                if total > _FREE_EXPANSION_BYTES + MAX_EXPANSION * file.tell():
                    raise LimitError(
                        f"{self.name} expands to more than {MAX_EXPANSION} times its size, which is the limit",
                        "if it is a real trace, unpack it with gunzip first",
                    )
                yield chunk
        except OSError as error:
            raise OpprofdError(f"{self.name} cannot be read: {error.strerror}", "copy it again") from None

    def _gunzip(self) -> Iterator[bytes]:
        chunk = bytearray()
        try:
            with gzip.GzipFile(fileobj=self._file, mode="rb") as stream:
                # read() would discard what it had inflated before meeting the damage.
                while piece := stream.read1(CHUNK_BYTES):
                    chunk += piece
                    if len(chunk) >= CHUNK_BYTES:
                        yield bytes(chunk)
                        chunk.clear()
        except (EOFError, zlib.error, gzip.BadGzipFile):
            self.broken = True
        yield bytes(chunk)

    def _too_large(self) -> LimitError:
        cause = f"{self.name} holds more than {self._max_bytes / 2**30:g} GiB of JSON, which is the limit"
        return LimitError(cause, TRACE_FEWER_STEPS)
