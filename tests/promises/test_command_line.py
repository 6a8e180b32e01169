"""Commands, flags, environment variables, exit codes and the fields of each JSON output."""

import json
import re
import shutil
import signal
import sys
from pathlib import Path

HERE = Path(__file__).parent
FORMAT1 = HERE.parent / "fixtures" / "format1.opprof"
STORED = HERE / "stored"
NO_SUCH_PID = 2**22
VIEWS = (
    "overview,operators,shapes,calls,oneline,stacks,lines,phases,steps,ranks,threads,kernels,gpu,communication,"
    "memory,ranges,sources,hangs,model,device,distributed,udf,OperatorView"
)
KEYED_BY_DATA = ("labels", "throttling", "gpm", "losses", "detached", "tracing", "errors")


def flags(help_text):
    """Each spelling, and whether it takes a value."""
    found = {}
    for line in re.findall(r"^  (-\S+(?: \S+)*)", help_text, re.MULTILINE):
        words = re.split(r",? (?:/ )?", line)
        takes = "a switch" if words[-1].startswith("-") else "takes a value"
        found |= {word: takes for word in words if word.startswith("-")}
    return found | dict.fromkeys(re.findall(r"OPPROFD_\w+", help_text), "a variable")


def shape(value, path=""):
    """Each field's path, with its type unless it is null."""
    found = {
        path: {} if value is None else {"number" if type(value) in (int, float) else type(value).__name__: 1}
    }
    if isinstance(value, list):
        children = [(f"{path}[]", item) for item in value]
    elif isinstance(value, dict) and not path.endswith(KEYED_BY_DATA):
        children = [(f"{path}.{key}", item) for key, item in value.items()]
    else:
        children = []
    for place, child in children:
        for below, types in shape(child, place).items():
            found[below] = found.get(below, {}) | ({} if below.endswith(("remedy", "reason")) else types)
    return found


def test_commands_and_flags(cli, holds):
    overview = cli("--help").stdout
    commands = re.findall(r"^  ([a-z]+) ", overview.partition("Commands:")[2], re.MULTILINE)
    holds("flags", {"": flags(overview)} | {name: flags(cli(name, "--help").stdout) for name in commands})


def test_the_values_that_flags_take(cli, tmp_path):
    cli(
        "report",
        FORMAT1,
        "--view",
        VIEWS,
        "--sort",
        "GPUAvg",
        "--unit",
        "us",
        "--since",
        "2",
        "--until",
        "-2s",
    )
    for suffix in ("html", "json", "pprof", "pb.gz", "speedscope.json", "folded", "csv", "kvp"):
        cli("export", f"a={FORMAT1},b={STORED / 'kernels.json'}", "-o", f"out.{suffix}")
        assert (tmp_path / f"out.{suffix}").stat().st_size


def test_exit_codes(cli, holds, job, tmp_path):
    (tmp_path / "bad.json").write_text('{"no_such_key": 1}')
    (tmp_path / "cut.opprof").write_bytes(FORMAT1.read_bytes()[:5000])
    shutil.copytree(STORED / "state", tmp_path / "state")
    python = ["run", "--", sys.executable, "-c"]
    cases = {
        "--version": ["--version"],
        "no such process": ["attach", NO_SUCH_PID],
        "a damaged file": ["report", "cut.opprof"],
        "no daemon": ["ps", "--address", "unix:none"],
        "an unknown flag": ["report", "--no-such-flag"],
        "a bad value": ["attach", NO_SUCH_PID, "--duration", "soon"],
        "a bad config": ["attach", NO_SUCH_PID, "--config", "bad.json"],
        "diagnose: no bottleneck": ["diagnose", STORED / "kernels.json"],
        "diagnose: a finding": ["diagnose", FORMAT1],
        "diagnose: hung": ["diagnose", STORED / "hung.opprof"],
        "diagnose: cannot tell": ["diagnose", job(), "-d", "0.5"],
        "diff: within the limit": ["diff", FORMAT1, FORMAT1, "--fail-above", "10%"],
        "diff: above the limit": ["diff", "state", FORMAT1, "--until-a", "13s", "--fail-above", "10%"],
        "run: the job's code": [*python, "raise SystemExit(7)"],
        "run: the job's signal": [*python, f"import os; os.kill(os.getpid(), {signal.SIGKILL:d})"],
    }
    holds("exit_codes", {name: cli(*args, code=None).returncode for name, args in cases.items()})


def test_json_fields(cli, holds, job, serve):
    """A live report's rows vary, so only its keys count here; test_stored.py holds the rows."""

    def printed(*args):
        return json.loads(cli(args[0], "--json", *args[1:], code=None).stdout)

    pid, at = job(env={"RANK": "0"}), ("--address", serve("--allow-trace").address)
    found = {
        "attach": dict.fromkeys(printed("attach", pid, "-d", "1"), 1),
        "attach --jsonl": dict.fromkeys(
            json.loads(cli("attach", pid, "-d", "1", "--jsonl").stdout.split("\n")[0]), 1
        ),
        "run": dict.fromkeys(printed("run", "--", sys.executable, "-c", "import time; time.sleep(1)"), 1),
        "diagnose": dict.fromkeys(printed("diagnose", FORMAT1), 1),
        "attach --background": shape(printed("attach", pid, "--background", *at)),
        "check": shape(printed("check", pid, *at)),
        "dump": shape(printed("dump", *at, "--address", "unix:none")),
    }
    listing, top = printed("ps", *at), printed("top", "-d", "1", *at)
    found["ps"] = shape(listing | {"processes": [row for row in listing["processes"] if row["pid"] == pid]})
    found["top"] = dict.fromkeys(top, 1) | {"nodes": dict.fromkeys(top["nodes"][0], 1)}
    found["trace"] = shape(printed("trace", *at))
    found["detach"] = shape(printed("detach", "--all", *at))
    holds("json_fields", found)


def test_environment_variables(cli, serve, job, tmp_path):
    cli("credentials", "keys")
    daemon = serve(
        *(
            "--tls-cert",
            "keys/server.crt",
            "--tls-key",
            "keys/server.key",
            "--token-file",
            "keys/control.token",
        ),
        listen="127.0.0.1:0",
    )
    reach = {"OPPROFD_ADDRESS": daemon.address, "OPPROFD_TLS_CA": "keys/ca.crt"}
    cli("detach", "--all", **reach, OPPROFD_TOKEN_FILE="keys/control.token")
    cli("detach", "--all", **reach, code=1)

    # With the second variable, each Python begins its stderr with a heading.
    pid, home = job(), {"XDG_STATE_HOME": str(tmp_path / "home"), "PYTHONPROFILEIMPORTTIME": "1"}
    quiet = cli("attach", pid, "-d", "0.5", **home)
    (oldest,) = (tmp_path / "home" / "opprofd" / "recordings").glob("*.opprof")
    debugged = cli("attach", pid, "-d", "0.5", **home, OPPROFD_DEBUG="1")
    assert debugged.stderr.count("self [us]") > quiet.stderr.count("self [us]") and oldest.exists()
    cli("attach", pid, "-d", "0.5", **home, OPPROFD_RECORDINGS_SIZE="1KB")
    assert not oldest.exists()
