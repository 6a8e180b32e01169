"""ELF files, unwind rules and snapshots: true on good input, and harmless on bad."""

import contextlib
import os
import struct
import sys
from pathlib import Path

import pytest
from elftools.dwarf.callframe import FDE
from elftools.elf.elffile import ELFFile
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.random import mtrand

from opprofd.analysis.classify.frameworks import runtimes
from opprofd.daemon.linux.elf import PT_GNU_EH_FRAME, DamagedError, ElfFile
from opprofd.daemon.linux.mappings import CodeMapping, open_mapped, parse_mappings
from opprofd.daemon.sources.native.tally import charge_of
from opprofd.daemon.sources.native.unwind import dwarf
from opprofd.daemon.sources.native.unwind.address_space import AddressSpace
from opprofd.daemon.sources.native.unwind.eh_frame import EhFrame
from opprofd.daemon.sources.native.unwind.interpreter import find_unnamed
from opprofd.daemon.sources.native.unwind.library import Library, shared_library
from opprofd.daemon.sources.native.unwind.walk import Snapshot, unwind
from tests.support.needs import need_python

SAMPLE = Path(mtrand.__file__)
SELF = Path("/proc/self")
RBP, RSP = 6, 7
CALLEE_SAVED = 3, RBP, 12, 13, 14, 15


def elf_of(path):
    return ElfFile(os.open(path, os.O_RDONLY))


def test_rules_agree_with_pyelftools():
    library, rows = Library(elf_of(SAMPLE), str(SAMPLE)), 0
    with SAMPLE.open("rb") as file:
        entries = ELFFile(file).get_dwarf_info().EH_CFI_entries()
    for row in (row for entry in entries if isinstance(entry, FDE) for row in entry.get_decoded().table):
        if row["cfa"].expr is None and row["cfa"].reg in (RBP, RSP):
            cfa = (dwarf.FROM_BP if row["cfa"].reg == RBP else dwarf.FROM_SP, row["cfa"].offset)
            bp = (dwarf.BP_AT_CFA, row[RBP].arg) if RBP in row else (dwarf.BP_KEPT, 0)
            saves = tuple(row[register].arg if register in row else 0 for register in CALLEE_SAVED)
            rows += library.site(row["pc"])[:5] == (*cfa, *bp, saves) or pytest.fail(f"differs at {row}")
    assert rows > 1000


def test_a_function_that_realigns_its_stack():
    program = bytes.fromhex("0c0708 41 0c0a00 41 1006027600 41 0f03767806")
    assert dwarf.interpret(program, 1, -8) == (
        [0, 1, 2, 3],
        [
            (dwarf.FROM_SP, 8, dwarf.BP_KEPT, 0, dwarf.NOTHING_SAVED),
            (dwarf.UNKNOWN, 0, dwarf.BP_KEPT, 0, dwarf.NOTHING_SAVED),
            (dwarf.UNKNOWN, 0, dwarf.BP_AT_BP, 0, (0, None, 0, 0, 0, 0)),
            (dwarf.BEHIND_BP, -8, dwarf.BP_AT_BP, 0, (0, None, 0, 0, 0, 0)),
        ],
    )


@pytest.mark.matrix
@pytest.mark.parametrize("version", ["3.8", "3.9", "3.10", "3.11", "3.12", "3.13", "3.14"])
def test_what_is_found_without_symbols_is_what_the_symbols_say(version):
    elf = elf_of(python := need_python(version))
    library = Library(elf, str(python))
    found = find_unnamed(elf, EhFrame(elf))
    assert found == {address: runtimes.label_interpreter_symbol(library.symbol(address)) for address in found}
    hot = {label for address, label in found.items() if ".cold" not in library.symbol(address)}
    assert hot == {runtimes.COLLECTOR, runtimes.GIL_WAIT}
    assert runtimes.BYTECODE in found.values()


def test_one_file_is_loaded_once():
    first, second = (shared_library(os.open(SAMPLE, os.O_RDONLY), str(SAMPLE)) for _ in range(2))
    assert first is second


def test_only_the_mapped_file_is_opened_and_never_through_a_symlink(tmp_path):
    (root := tmp_path / "root").mkdir()
    (root / "real").mkdir()
    (root / "real/lib.so").write_text("mapped")
    (root / "link").symlink_to(root / "real")
    os.mkfifo(root / "fifo")

    def opens(path, inode_of):
        fd = open_mapped(tmp_path, CodeMapping(1, 2, 0, 0, (root / inode_of).stat().st_ino, path))
        return fd is not None and os.close(fd) is None

    assert opens("/real/lib.so", "real/lib.so")
    assert not opens("/link/lib.so", "real/lib.so")
    assert not opens("/real/lib.so", "real")
    assert not opens("/fifo", "fifo")


@given(st.binary(max_size=40))
def test_a_mapped_file_may_have_any_name(name):
    name = b"/a" + name.replace(b"\n", b"").replace(b"\\", b"")
    (mapping,) = parse_mappings(b"10-20 r-xp 00 fe:01 7    %s\n20-30 rw-p 00 00:00 0 \n" % name)
    assert os.fsencode(mapping.path) == name and mapping.is_file


def vital_offsets():
    elf = elf_of(SAMPLE)
    frames = next(segment for segment in elf.segments if segment.type == PT_GNU_EH_FRAME)
    (sections_at,) = struct.unpack("<Q", elf.read(0x28, 8))
    return st.one_of(
        st.integers(0, 700),
        st.integers(frames.offset, frames.offset + 40),
        st.integers(frames.offset, frames.offset + frames.size + 3000),
        st.integers(sections_at, sections_at + 64 * len(elf.sections) - 1),
    )


@settings(max_examples=200)
@given(st.lists(st.tuples(vital_offsets(), st.binary(min_size=1, max_size=8)), max_size=30), st.floats(0, 4))
def test_a_damaged_file_is_refused_or_read_as_far_as_it_goes(damage, length):
    code = next(load for load in elf_of(SAMPLE).loads if load.flags & 1)
    data = SAMPLE.read_bytes()
    fd = os.memfd_create("damaged")
    os.write(fd, data[: int(length * len(data))])
    for offset, noise in damage:
        os.pwrite(fd, noise, offset)
    with contextlib.suppress(DamagedError):
        library = Library(elf := ElfFile(fd), str(SAMPLE))
        assert not find_unnamed(elf, EhFrame(elf))
        for address in range(code.address, code.address + code.size, code.size // 30):
            assert library.site(address)[0] in range(dwarf.UNKNOWN + 1)
            assert library.follows_call(address) in (True, False)


@settings(max_examples=300)
@given(st.binary(max_size=60))
def test_any_unwind_program_is_refused_or_gives_ordered_rows(program):
    with contextlib.suppress(DamagedError):
        offsets, rules = dwarf.interpret(program, 1, -8)
        assert offsets == sorted(offsets) and offsets[0] == 0 and len(offsets) == len(rules)


BASE = 0x7FFC_0000_0000
WORDS = st.one_of(
    st.integers(0, 2**64 - 1),
    st.integers(BASE - 64, BASE + 4096),
    *(
        st.integers(mapping.start, mapping.end - 1)
        for mapping in parse_mappings((SELF / "maps").read_bytes())
        if "libc." in mapping.path or mapping.path in (str(SAMPLE), os.path.realpath(sys.executable))
    ),
)


@pytest.fixture(scope="module")
def own_space():
    return AddressSpace(os.getpid())


@settings(max_examples=200)
@given(WORDS, WORDS, st.lists(WORDS, max_size=100), st.binary(max_size=7), st.booleans())
def test_a_damaged_snapshot_still_gets_a_row(own_space, ip, bp, words, tail, cut):
    stack = struct.pack(f"<{len(words)}Q", *words) + tail
    unwound = unwind(own_space, Snapshot(ip, BASE, bp, stack, cut))
    assert charge_of(unwound, False).row
    for call in unwound.calls:
        assert len(call.values(memoryview(stack[: 8 * len(words)]).cast("Q"), BASE, (0,) * 6)) <= call.places
