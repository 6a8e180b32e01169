"""The headers of an x86-64 ELF file.

The file is the job's, so every read is bounded, and it is read rather than mapped: a mapping would count
as our memory, and would kill us with SIGBUS if the file shrank. pyelftools has no such bounds, and takes 48 ms
over libtorch's headers where this takes 0.05.
"""

import os
import struct
import weakref
from typing import NamedTuple

PT_LOAD = 1
PT_GNU_EH_FRAME = 0x6474E550
PF_X = 1
SHT_SYMTAB = 2
SHT_DYNSYM = 11

_MAGIC = b"\x7fELF\x02\x01"  # 64 bits, little-endian
_EM_X86_64 = 62
_HEADER = struct.Struct("<6s12xH12xQQ8xH2xH2x")  # e_ident, e_machine, e_phoff, e_shoff, e_phnum, e_shnum
_SEGMENT = struct.Struct("<IIQQ8xQ16x")
_SECTION = struct.Struct("<4xI16xQQI20x")
_LARGEST_READ = 32 << 20
_LARGEST_OFFSET = 1 << 48


class DamagedError(Exception):
    """The bytes are not what the format says."""


class Segment(NamedTuple):
    type: int
    flags: int
    offset: int
    address: int
    size: int


class Section(NamedTuple):
    type: int
    offset: int
    size: int
    link: int


class ElfFile:
    """Takes over `fd`. Addresses are the file's own, before relocation."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        weakref.finalize(self, os.close, fd)
        header = self.read(0, _HEADER.size).ljust(_HEADER.size, b"\0")
        magic, machine, segments_at, sections_at, segment_count, section_count = _HEADER.unpack(header)
        if magic != _MAGIC or machine != _EM_X86_64:
            raise DamagedError("not an x86-64 ELF file")
        self.segments = [Segment(*row) for row in self._table(_SEGMENT, segments_at, segment_count)]
        self.sections = [Section(*row) for row in self._table(_SECTION, sections_at, section_count)]
        self.loads = [segment for segment in self.segments if segment.type == PT_LOAD]

    def read(self, offset: int, size: int) -> bytes:
        """As much of the range as there is."""
        if not 0 <= offset < _LARGEST_OFFSET or size <= 0:
            return b""
        try:
            return os.pread(self._fd, min(size, _LARGEST_READ), offset)
        except OSError:  # such as a stale NFS handle
            return b""

    def read_at(self, address: int, size: int) -> bytes:
        for _, _, offset, start, length in self.loads:
            if start <= address < start + length:
                return self.read(offset + address - start, min(size, start + length - address))
        return b""

    def code_address(self, offset: int, size: int) -> int | None:
        """The address of file offset `offset`, where an executable mapping of `size` bytes begins."""
        for load in self.loads:
            if load.flags & PF_X and offset < load.offset + load.size and load.offset < offset + size:
                return load.address + offset - load.offset
        return None

    def section(self, section_type: int) -> Section | None:
        return next((section for section in self.sections if section.type == section_type), None)

    def _table(self, row: struct.Struct, offset: int, count: int) -> list[tuple[int, ...]]:
        data = self.read(offset, count * row.size)
        return list(row.iter_unpack(data[: len(data) - len(data) % row.size]))
