"""Runs programs bare and under back-to-back traced windows, and shows where the two differ.

python -m tests.differential [FAMILY...] [--python 3.10] [-k REGEX] [--sample N] [--seed N]

It compares results bit for bit, output, warnings, exit codes, and when dropped objects are freed. In a
difference, "-" is the bare run and "+" the traced one. Exits with 1 if a program differs or was not traced.
"""

import argparse
import logging
import os
import re
import shutil
import subprocess
import sys
import textwrap
import time
from collections import Counter
from pathlib import Path

from rich.console import Console
from rich.table import Table

from tests.differential.comparing import FAILURES, FAMILIES, Verdict, compare
from tests.differential.running import Setup

VERSIONS = "import platform, torch; print(f'Python {platform.python_version()}, torch {torch.__version__}')"


def interpreter(text):
    installed = Path(os.environ.get("OPPROFD_TEST_PYTHONS", "/nonexistent")) / f"torch{text}/bin/python"
    if found := shutil.which(installed) or shutil.which(text):
        return os.path.abspath(found)
    raise argparse.ArgumentTypeError(f"found neither {text} nor $OPPROFD_TEST_PYTHONS/torch{text}")


def parse_options():
    parser = argparse.ArgumentParser(
        prog="python -m tests.differential",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    add = parser.add_argument
    add("families", nargs="*", metavar="FAMILY", help=f"{', '.join(FAMILIES)}; by default all")
    add("--python", action="append", type=interpreter, help="a path, 3.10 or 3.14; may be repeated")
    add("-k", dest="pattern", default="", metavar="REGEX", help="only the programs whose names match")
    add("--sample", type=int, metavar="N", help="at most this many programs of each family")
    add("--seed", type=int, default=0, help="decides the sample, the weights and the inputs")
    add("--trace-memory", action="store_true", help="trace allocations too")
    add("--cut-after", type=float, metavar="SECONDS", help="end windows wherever a longer step then is")
    add("--lines", type=int, default=20, help="show this much of each difference")
    add("--timeout", type=int, default=Setup.timeout_s, metavar="SECONDS", help="for each program")
    add("-v", "--verbose", action="store_true", help="name each program as it begins")
    options = parser.parse_args()
    if unknown := set(options.families) - {*FAMILIES, "controls"}:
        parser.error(f"there is no family named {min(unknown)}: choose from {', '.join(FAMILIES)}")
    if options.sample is not None and options.sample < 1:
        parser.error("give a --sample of 1 or more")
    try:
        re.compile(options.pattern)
    except re.error as error:
        parser.error(f"-k takes a regular expression: {error}")
    return options


def show(results, title, lines):
    counts = {}
    for name, result in results.items():
        counts.setdefault(name.partition("/")[0], Counter())[result.verdict] += 1
        if result.verdict is not Verdict.SAME:
            print(f"{result.verdict.value.upper()}: {name}")
            print(textwrap.indent("\n".join(result.detail.splitlines()[:lines]), "    "))
    table = Table("family", "programs", *(verdict.value for verdict in Verdict), title=title)
    for family, count in {**counts, "all": sum(counts.values(), Counter())}.items():
        table.add_row(family, str(count.total()), *(str(count[verdict]) for verdict in Verdict))
    Console(width=120).print(table)


def main():
    options, failed = parse_options(), False
    if options.verbose:
        logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    families = options.families or FAMILIES
    sample = dict.fromkeys(families, options.sample) if options.sample else None
    settings = {
        "memory": options.trace_memory,
        "timeout_s": options.timeout,
        "cut_after_s": options.cut_after,
    }
    for python in options.python or [sys.executable]:
        asked = subprocess.run([python, "-c", VERSIONS], stdout=subprocess.PIPE, text=True)
        if asked.returncode:
            sys.exit(f"{python} cannot import PyTorch")
        began = time.monotonic()
        results = compare(python, families, options.seed, options.pattern, sample, **settings)
        if not any(name.partition("/")[0] in families for name in results):
            sys.exit(f"no program's name matches {options.pattern!r}")
        title = f"{asked.stdout.strip()}, seed {options.seed}: {time.monotonic() - began:.0f} s"
        show(results, title, options.lines)
        failed |= any(result.verdict in FAILURES for result in results.values())
    sys.exit(failed)


if __name__ == "__main__":
    main()
