"""Fuzzes our parsers, one after another on one core, and prints what each target met.

    python -m tests.fuzz [TARGET...] [--seconds 30]
    python -m tests.fuzz TARGET --replay FILE

With atheris (the `fuzz` extra) coverage guides it, and the corpus is kept for the next run.
"""

import argparse
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.fuzz.catalogue import TARGETS
from tests.fuzz.trial import accepts

_ROOT = Path(__file__).parents[2]
_ROW = "{:18} {:>10} {:>9} {:>9} {:>8} {:>6}"
_GRACE_S = 300


def fuzz(name, folder, options):
    """The outcomes by count, and one input for each kind of crash."""
    shutil.rmtree(folder / "crashes", ignore_errors=True)
    for part in ("corpus", "crashes", "scratch"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    for part in ("counts", "current"):
        (folder / part).write_bytes(b"")
    arguments = TARGETS[name].read.__module__, name, folder, options.seconds, options.seed, options.engine
    with open(folder / "log", "wb") as log:
        try:
            subprocess.run(
                ["nice", sys.executable, "-m", "tests.fuzz.worker", *map(str, arguments)],
                cwd=_ROOT,
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
                stdout=log,
                stderr=log,
                timeout=options.seconds + _GRACE_S,
                check=True,
            )
        except subprocess.SubprocessError:
            shutil.copy(folder / "current", folder / "crashes" / "died")
            shutil.copy(folder / "log", folder / "crashes" / "died.txt")
    counts = Counter(json.loads((folder / "counts").read_text() or "{}"))
    return counts, sorted(path for path in (folder / "crashes").iterdir() if not path.suffix)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"default: {', '.join(TARGETS)}")
    parser.add_argument("--seconds", type=int, default=30, help="for each target")
    parser.add_argument("--seed", type=int, default=1)
    default_engine = "atheris" if importlib.util.find_spec("atheris") else "blind"
    parser.add_argument("--engine", choices=("atheris", "blind"), default=default_engine)
    parser.add_argument("--folder", type=Path, default=_ROOT / ".fuzz", help="for the corpus and the crashes")
    parser.add_argument("--replay", type=Path, metavar="FILE", help="run one input, and let it crash")
    options = parser.parse_args()
    if unknown := set(options.targets) - set(TARGETS):
        parser.error(f"no target is called {', '.join(sorted(unknown))}; there are {', '.join(TARGETS)}")
    if options.seconds < 1 or (options.replay and len(options.targets) != 1):
        parser.error("--seconds is at least 1, and --replay takes one target")
    if options.replay:
        with tempfile.TemporaryDirectory() as folder:
            accepted = accepts(TARGETS[options.targets[0]], options.replay.read_bytes(), Path(folder))
        return print("accepted" if accepted else "refused")

    print(_ROW.format("target", "executions", "accepted", "refused", "crashes", "kinds"))
    found = []
    for name in options.targets or TARGETS:
        counts, crashes = fuzz(name, options.folder.absolute() / name, options)
        outcomes = (counts[outcome] for outcome in ("accepted", "refused", "crashed"))
        print(_ROW.format(name, counts.total(), *outcomes, len(crashes)), flush=True)
        found += crashes
    for path in found:
        print(f"crash: {path} (its traceback is in {path.name}.txt)")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
