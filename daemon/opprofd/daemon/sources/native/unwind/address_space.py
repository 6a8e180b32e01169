"""The code of one process, by the addresses that it sees."""

import time
from bisect import bisect_right
from pathlib import Path

import numpy as np

from opprofd.analysis.classify.frameworks.jax import label_generated_code
from opprofd.analysis.classify.labels import Label, package_of_file, row_of_file
from opprofd.common.units import SECOND
from opprofd.daemon.linux import procfs
from opprofd.daemon.linux.elf import DamagedError
from opprofd.daemon.linux.mappings import CodeMapping, open_mapped, parse_mappings
from opprofd.daemon.sources.native.unwind.library import NO_RULE, Library, Site, shared_library
from opprofd.daemon.sources.native.unwind.tails import Tails

_MOST_RETURNS = 20_000
# After reading the maps again, wait this many times as long as it took.
_WAIT_PER_COST, _SPECULATIVE_WAIT_PER_COST = 20, 400
_LONGEST_TRUST_NS = 10 * SECOND  # a library can be replaced by another at the same address


class AddressSpace:
    def __init__(self, pid: int) -> None:
        """Raises OSError if the process's maps cannot be read."""
        self.pid = pid
        self.returns: dict[int, Site] = {}
        """The return addresses seen so far."""
        self.tails = Tails()
        self.unreadable: set[str] = set()
        """The files that samples ran through and that could not be opened."""
        self.packages: dict[str, str] = {}
        """Of the files that samples ran through, by the name of a file's row in the operator table."""
        self._calls: dict[int, Site | None] = {}
        self._mappings: list[CodeMapping] = []
        self._generated: Label | None = None
        self._loaded: dict[CodeMapping, tuple[Library, int] | None] = {}
        self._read_ns, self._cost_ns = time.monotonic_ns(), 0
        self._read_maps()

    def site(self, address: int) -> Site | None:
        """None if there is no code at `address`."""
        mapping = self._mapping(address)
        if mapping is None:
            return None
        loaded = self._load(mapping)
        return NO_RULE if loaded is None else loaded[0].site(address - loaded[1])

    def in_library(self, address: int) -> tuple[Library, int] | None:
        """The file that holds the code at `address`, and the address that the code has there."""
        mapping = self._mapping(address)
        loaded = self._load(mapping) if mapping else None
        return (loaded[0], address - loaded[1]) if loaded else None

    def generated_label(self, address: int) -> Label | None:
        """What the code at `address` is for, if it was made at run time by a framework that we know."""
        mapping = self._mapping(address)
        return None if mapping is None or mapping.is_file else self._generated

    def return_site(self, address: int) -> Site | None:
        site = self.site(address - 1)  # a call can be its function's last instruction
        if site is not None:
            if len(self.returns) >= _MOST_RETURNS:
                self.returns.clear()
            self.returns[address] = site
        return site

    def site_after_call(self, address: int) -> Site | None:
        """As `return_site`, for a word that may be anything: None unless a call comes just before it."""
        try:
            return self._calls[address]
        except KeyError:
            if len(self._calls) >= _MOST_RETURNS:
                self._calls.clear()
            mapping = self._mapping(address)
            loaded = self._load(mapping) if mapping else None
            follows_call = loaded is not None and loaded[0].follows_call(address - loaded[1])
            site = self._calls[address] = self.return_site(address) if follows_call else None
            return site

    def code_pointers(self, words: "memoryview[int]") -> list[int]:
        """The indices of the words that point into code."""
        inside = self._bounds.searchsorted(np.frombuffer(words, np.uint64), "right") & 1
        indices: list[int] = inside.nonzero()[0].tolist()
        return indices

    def refresh(self, speculative: bool = False) -> bool:
        """Reads the maps again, unless that was done a moment ago, and says whether they changed."""
        if time.monotonic_ns() < self._read_ns + self._cost_ns * (
            _SPECULATIVE_WAIT_PER_COST if speculative else _WAIT_PER_COST
        ):
            return False
        began_ns = time.thread_time_ns()
        try:
            return self._read_maps()
        except OSError:
            return False
        finally:
            self._read_ns, self._cost_ns = time.monotonic_ns(), time.thread_time_ns() - began_ns

    def refresh_if_old(self) -> None:
        if time.monotonic_ns() > self._read_ns + _LONGEST_TRUST_NS:
            self.refresh()

    def _read_maps(self) -> bool:
        mappings = parse_mappings(procfs.read_maps(self.pid))
        # A process that has ended has none, but its last samples are still to be named.
        changed = bool(mappings) and mappings != self._mappings
        if changed:
            current = set(mappings)
            if not current.issuperset(mapping for mapping in self._mappings if mapping.is_file):
                self.returns.clear()
                self.tails.clear()
                self._calls.clear()
                self.unreadable.clear()
            self._loaded = {old: loaded for old, loaded in self._loaded.items() if loaded and old in current}
            self._mappings = mappings
            labels = (label_generated_code(mapping.path.rpartition("/")[2]) for mapping in mappings)
            self._generated = next(filter(None, labels), None)
        self._starts = [mapping.start for mapping in self._mappings]
        self._bounds = np.array([edge for m in self._mappings if m.is_file for edge in m[:2]], np.uint64)
        return changed

    def _mapping(self, address: int) -> CodeMapping | None:
        index = bisect_right(self._starts, address) - 1
        return self._mappings[index] if index >= 0 and address < self._mappings[index].end else None

    def _load(self, mapping: CodeMapping) -> tuple[Library, int] | None:
        """The mapping's library, and how far it has been moved."""
        if mapping not in self._loaded:
            self._loaded[mapping] = self._open(mapping) if mapping.is_file else None
        return self._loaded[mapping]

    def _open(self, mapping: CodeMapping) -> tuple[Library, int] | None:
        fd = open_mapped(Path(procfs.path(self.pid)), mapping)
        if fd is None:
            self.unreadable.add(mapping.path)
            return None
        try:
            library = shared_library(fd, mapping.path)
        except DamagedError:
            return None
        if package := package_of_file(mapping.path):
            self.packages[row_of_file(mapping.path.rpartition("/")[2])] = package
        address = library.elf.code_address(mapping.offset, mapping.end - mapping.start)
        return None if address is None else (library, mapping.start - address)
