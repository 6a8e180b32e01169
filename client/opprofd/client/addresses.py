"""From what people type (several addresses, Slurm node lists, a hosts file) to one address for each daemon."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from opprofd.common.endpoints import DEFAULT_PORT, parse_endpoint
from opprofd.common.errors import UsageError
from opprofd.common.text import read_text

MAX_DAEMONS = 4096
_RANGES = re.compile(r"\[([\d,-]+)\]")
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[]*\])")


def expand_addresses(
    specs: Iterable[str], hosts_file: Path | None = None, port: int = DEFAULT_PORT
) -> list[str]:
    specs = list(specs)
    if hosts_file is not None:
        lines = (
            line.partition("#")[0].split() for line in read_text(hosts_file, "the hosts file").splitlines()
        )
        listed = [words[0] for words in lines if words]  # MPI's host files add "slots=8"
        if not listed:
            raise UsageError(f"{hosts_file} names no host", "list one HOST:PORT on each line")
        specs += listed
    addresses = list(islice((address for spec in specs for address in _expand(spec)), MAX_DAEMONS + 1))
    if len(addresses) > MAX_DAEMONS:
        raise UsageError(f"more than {MAX_DAEMONS} daemons were named", "narrow the node list")
    return list(dict.fromkeys(str(parse_endpoint(address, port)) for address in addresses))


def _expand(spec: str) -> Iterator[str]:
    if spec.startswith("unix:"):
        yield spec
        return
    parts = [part.strip() for part in _COMMA_OUTSIDE_BRACKETS.split(spec)]
    # In "$SLURM_NODELIST:7878" the one port is meant for every node.
    shared_port = re.search(r":\d+$", parts[-1])
    for part in parts:
        yield from _expand_ranges(
            part + shared_port[0] if shared_port and not re.search(r":\d+$", part) else part
        )


def _expand_ranges(pattern: str) -> Iterator[str]:
    match = _RANGES.search(pattern)
    if match is None:
        yield pattern
        return
    for item in match[1].split(","):
        bounds = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", item)
        if bounds is None or int(bounds[2] or bounds[1]) < int(bounds[1]):
            raise UsageError(f"{item!r} in {pattern!r} is not a range of nodes", "write it like n[01-16,20]")
        for number in range(int(bounds[1]), int(bounds[2] or bounds[1]) + 1):
            for rest in _expand_ranges(pattern[match.end() :]):
                yield f"{pattern[: match.start()]}{number:0{len(bounds[1])}}{rest}"
