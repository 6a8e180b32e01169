"""Machine-readable output on stdout, and notes for people on stderr."""

import contextlib
import sys
from collections.abc import Mapping

from opprofd.common.errors import OpprofdError
from opprofd.common.text import printable


def print_json(document: object) -> None:
    import msgspec  # which --help does without

    sys.stdout.flush()
    sys.stdout.buffer.write(msgspec.json.encode(document) + b"\n")
    sys.stdout.buffer.flush()


def note(text: str) -> None:
    with contextlib.suppress(OSError):  # the terminal may have hung up
        print(printable(text), file=sys.stderr, flush=True)


def warn(problem: object) -> None:
    note(f"opprofd: {problem}")


def print_outcomes(outcomes: Mapping[str, list[str] | OpprofdError], verb: str, json: bool) -> list[str]:
    """How a command fared on each daemon. Returns the attachment ids, or raises once all is printed."""
    done = {address: ids for address, ids in outcomes.items() if isinstance(ids, list)}
    failed = {address: error for address, error in outcomes.items() if isinstance(error, OpprofdError)}
    if json:
        print_json({verb: done, "errors": {address: error.cause for address, error in failed.items()}})
    else:
        for address, ids in done.items():
            print(printable(f"{address}: {verb} {', '.join(ids) or 'nothing'}"))
    if not failed:
        return [name for ids in done.values() for name in ids]
    if len(outcomes) == 1:
        raise next(iter(failed.values()))
    for address, error in failed.items():
        note(f"{address}: {error}")
    if not done:
        raise OpprofdError(f"all {len(failed)} daemons failed", "see above")
    others = "the others did" if len(done) > 1 else "the other did"
    raise OpprofdError(f"{len(failed)} of {len(outcomes)} daemons failed", f"see above; {others} as asked")
