"""Telling how a command that went to many daemons fared on each."""

from collections.abc import Mapping

from opprofd.cli.output import note, print_json
from opprofd.common.errors import OpprofdError
from opprofd.common.text import printable


def raise_failures(outcomes: Mapping[str, object]) -> None:
    """To be called after what the other nodes gave has been printed."""
    failed = {address: error for address, error in outcomes.items() if isinstance(error, OpprofdError)}
    if failed and len(outcomes) == 1:
        raise next(iter(failed.values()))
    for address, error in failed.items():
        note(f"{address}: {error}")
    if failed:
        raise OpprofdError(
            f"{len(failed)} of {len(outcomes)} daemons failed", "see above; the others did as asked"
        )


def print_outcomes(outcomes: Mapping[str, list[str] | OpprofdError], verb: str, json: bool) -> list[str]:
    """Returns the attachment ids."""
    done = {address: ids for address, ids in outcomes.items() if isinstance(ids, list)}
    if json:
        errors = {
            address: error.cause for address, error in outcomes.items() if isinstance(error, OpprofdError)
        }
        print_json({verb: done, "errors": errors})
    else:
        for address, ids in done.items():
            print(printable(f"{address}: {verb} {', '.join(ids) or 'nothing'}"))
    raise_failures(outcomes)
    return [name for ids in done.values() for name in ids]
