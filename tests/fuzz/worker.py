"""The process that fuzzes one target: `worker.py MODULE TARGET FOLDER SECONDS SEED ENGINE`.

It goes on after a crash. It may also be killed by one, so it keeps its counts and its current input in files.
"""

import contextlib
import importlib
import itertools
import json
import os
import random
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

from tests.fuzz.trial import TooSlowError, accepts, kind_of

_LONGEST_INPUT_BYTES = 2**19


class Worker:
    def __init__(self, target, folder):
        self._target = target
        self._folder = folder
        self._counts = Counter()
        self._current, self._counts_file = (
            os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) for name in ("current", "counts")
        )

    def attempt(self, data):
        os.ftruncate(self._current, os.pwrite(self._current, data, 0))
        try:
            self._counts[
                "accepted" if accepts(self._target, data, self._folder / "scratch") else "refused"
            ] += 1
        except (Exception, TooSlowError) as crash:
            self._counts["crashed"] += 1
            path = self._folder / "crashes" / kind_of(crash)
            if not path.exists() or len(data) < path.stat().st_size:
                path.write_bytes(data)
                path.with_suffix(".txt").write_text(traceback.format_exc(), errors="backslashreplace")
        os.pwrite(self._counts_file, json.dumps(self._counts).encode(), 0)


def main(module, name, folder, seconds, seed, engine):
    folder, guided = Path(folder), engine == "atheris"
    if guided:
        import atheris
    with atheris.instrument_imports(include=["opprofd"]) if guided else contextlib.nullcontext():
        from tests.fuzz.mutating import mutants

        # Instrumenting takes long, so only what this target needs is imported, some of it by its first input.
        target = importlib.import_module(module).TARGETS[name]
        seeds, worker = target.seeds(folder / "scratch"), Worker(target, folder)
        target.read(seeds[0], folder / "scratch")

    if not guided:
        deadline = time.monotonic() + int(seconds)
        for data in itertools.takewhile(lambda _: time.monotonic() < deadline, mutants(target, seeds, seed)):
            worker.attempt(data)
        return

    def mutate(data, most_bytes, seed):
        rng = random.Random(seed)
        # Most of the corpus is damaged already, and more damage seldom gets it past the first check.
        changed = target.mutate(data if data and rng.random() < 0.6 else rng.choice(seeds), rng)
        return changed if len(changed) <= most_bytes else data

    for number, data in enumerate(seeds):
        (folder / "corpus" / f"seed{number}").write_bytes(data)
    flags = f"-max_total_time={seconds} -seed={seed} -max_len={_LONGEST_INPUT_BYTES} -timeout=120"
    atheris.Setup(
        [name, *flags.split(), f"-artifact_prefix={folder}/", str(folder / "corpus")],
        lambda data: worker.attempt(data or seeds[0]),
        custom_mutator=mutate,
    )
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
