"""The files that people write: `--config`, and a daemon's rules."""

import json
from pathlib import Path

from opprofd.cli.config import load_config
from opprofd.daemon.access.policy import Policy
from opprofd.daemon.node.rules import load_rules
from tests.fuzz.mutating import mutate_json
from tests.fuzz.targets.base import Target, saved

_PADDLE = Path(__file__).parents[2] / "fixtures" / "paddle" / "configs"
_SAMPLING = {"duration": 30, "rate": 99.5, "every": "5m", "for": "20s", "rank": [0, 3], "on_hang": "2m"}
_TRACING = {"trace": True, "trace_steps": 3, "trace_every": 60, "max_overhead": "2%", "on_slow": "1.5x"}


def config_seeds(_):
    paddle = [path.read_bytes() for path in sorted(_PADDLE.glob("*.json")) if "refuse" not in path.name]
    ours = _SAMPLING | {"output": "~/run.opprof"}, _TRACING | {"rank": "0-7"}
    return paddle + [json.dumps(config).encode() for config in ours]


def rule_seeds(_):
    rules = [
        {"name": "research", "user": "root", "command": r"train.*\.py", "settings": _TRACING},
        {"name": "gpu-jobs", "gpu": True, "cgroup": "/jobs", "user": 1000, "settings": _SAMPLING},
    ]
    return [json.dumps({"rules": rules}).encode()]


TARGETS = {
    "config": Target(config_seeds, mutate_json, lambda data, folder: load_config(saved(data, folder / "c"))),
    "rules": Target(
        rule_seeds,
        mutate_json,
        lambda data, folder: load_rules(saved(data, folder / "r"), Policy(allow_trace=True)),
    ),
}
