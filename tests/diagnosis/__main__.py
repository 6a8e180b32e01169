"""Scores `opprofd diagnose` on real jobs with one planted fault each, and on healthy ones. Use a quiet machine."""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

from opprofd.analysis.findings import diagnose
from opprofd.analysis.loading import load
from opprofd.analysis.report import build_report
from opprofd.analysis.window import end_unix_ns
from opprofd.analysis.window.merge import merge
from tests.diagnosis.cases import CASES, kill_tree
from tests.support.cli import opprofd

RIGHT_SHARE = 0.9
STEP_ERROR = 0.02
LONGEST_S = 15


def record(case, folder, python):
    job = case.start(python=python)
    try:
        began = time.monotonic()
        duration = ("-d", case.seconds) if case.seconds else ()
        output = ("-o", folder / f"{case.name}.opprof", "--overwrite")
        result = opprofd("diagnose", job.pid, *duration, *output, code=None)
        seconds = time.monotonic() - began
        assert result.returncode in (0, 3, 4, 5), result.stderr
        assert job.process.poll() is None, f"the job ended:\n{job.stderr}"
        ends = [int(line.split()[1]) for line in job.stdout.splitlines() if line.startswith("step ")]
    finally:
        kill_tree(job)
    (folder / f"{case.name}.txt").write_text(result.stdout)
    (folder / f"{case.name}.json").write_text(json.dumps({"step_ends_ns": ends, "seconds": seconds}))


def judge(case, folder):
    """With today's code, so that kept recordings can be scored again."""
    windows = [window for _, window in load([folder / f"{case.name}.opprof"]).windows()]
    facts = json.loads((folder / f"{case.name}.json").read_text())
    ends = [ns for ns in facts["step_ends_ns"] if windows[0].start_unix_ns <= ns <= end_unix_ns(windows[-1])]
    step_ms = (ends[-1] - ends[0]) / (len(ends) - 1) / 1e6 if len(ends) > 1 else None
    return build_report(merge(windows), windows, diagnose(windows)), step_ms, facts["seconds"]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.diagnosis", description=__doc__)
    parser.add_argument("names", nargs="*", help="cases, kinds of finding, or 'none' for the healthy jobs")
    parser.add_argument("--all", action="store_true", help="also run the extra cases")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep recordings and outputs here")
    parser.add_argument("--rescore", type=Path, metavar="FOLDER", help="score kept recordings; run nothing")
    parser.add_argument("--python", default=sys.executable, help="the jobs' interpreter")
    args = parser.parse_args()
    cases = [case for case in CASES.values() if {case.name, case.kind or "none"} & set(args.names)]
    if unknown := set(args.names) - {name for case in cases for name in (case.name, case.kind or "none")}:
        parser.error(f"no such case: {', '.join(sorted(unknown))}; there are {', '.join(CASES)}")
    cases = cases or [case for case in CASES.values() if args.all or args.rescore or not case.extra]

    faulty, healthy, steps, times = [], [], [], []
    with tempfile.TemporaryDirectory() as temporary:
        folder = args.rescore or args.keep or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        for case in cases:
            if not args.rescore:
                record(case, folder, args.python)
            elif not (folder / f"{case.name}.json").exists():
                continue
            report, step_ms, seconds = judge(case, folder)
            right = case.is_met_by(report.findings)
            (faulty if case.kind else healthy).append(right)
            times.append(seconds)
            kinds = "+".join(finding.kind for finding in report.findings) or report.verdict.outcome
            print(
                f"{'ok   ' if right else 'WRONG'} {case.name:24} {kinds}: {report.verdict.headline}",
                flush=True,
            )
            if case.even_steps and step_ms:
                error = report.steps and report.steps.mean_ms / step_ms - 1
                print(
                    f"{'':30} steps of {step_ms:.0f} ms: {'not counted' if error is None else f'{error:+.1%}'}"
                )
                steps.append(error is not None and abs(error) <= STEP_ERROR)

    scores = (
        ("faulty jobs with the right first finding", faulty, RIGHT_SHARE),
        ("healthy jobs with no finding", healthy, 1),
        (f"step times within {STEP_ERROR:.0%} of the job's own", steps, 1),
        (f"answers within {LONGEST_S} s", [seconds <= LONGEST_S for seconds in times], 1),
    )
    print()
    met = [sum(results) >= share * len(results) for _, results, share in scores]
    for (what, results, _), is_met in zip(scores, met, strict=True):
        if results:
            print(f"{what}: {sum(results)} of {len(results)}, {'met' if is_met else 'missed'}")
    return 0 if times and all(met) else 1


sys.exit(main())
