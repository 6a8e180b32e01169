"""The soaks, which .github/CONTRIBUTING.md describes. Exits with 1 if any fails.

python -m tests.soaks [cycles] [week] [kills]
"""

import argparse
import sys
import traceback

from tests.soaks import cycles, kills, week

PARTS = {
    "cycles": lambda options: cycles.soak(options.cycles, options.traced),
    "week": lambda options: week.soak(options.days),
    "kills": lambda options: kills.soak(options.kills, options.seed),
}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soaks", description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; by default all")
    parser.add_argument("--cycles", type=int, default=1000, help="attach and detach this many times")
    parser.add_argument("--traced", type=int, help="how many of the cycles trace; by default a fifth")
    parser.add_argument("--days", type=float, default=7, help="the time that passes on the fast clock")
    parser.add_argument("--kills", type=int, default=200, help="kill the daemon this many times")
    parser.add_argument("--seed", type=int, default=0, help="decides when the kills come")
    options = parser.parse_args()
    if options.traced is None:
        options.traced = options.cycles // 5
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no soak named {min(unknown)}: choose from {', '.join(PARTS)}")
    if options.cycles < 4 or not 0 <= options.traced <= options.cycles:
        parser.error("give 4 or more --cycles, and no more --traced than that")
    if options.days < week.FEWEST_DAYS:
        parser.error(f"give {week.FEWEST_DAYS} or more --days")
    failed = []
    for name in options.parts or PARTS:
        print(f"\n== {name}", flush=True)
        try:
            PARTS[name](options)
        except Exception:
            traceback.print_exc()
            failed.append(name)
    sys.exit(f"FAILED: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
