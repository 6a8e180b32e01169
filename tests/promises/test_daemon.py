"""What each flag, config key and rule key sets; the RPCs that are served; the metrics."""

import json
import os
import re
import sys
import time
import urllib.request
import uuid
from pathlib import Path

import grpc
from google.protobuf.json_format import MessageToDict
from prometheus_client.parser import text_string_to_metric_families

from opprofd.client import Client, make_settings
from opprofd.protos.v1 import service_pb2

HERE = Path(__file__).parent
RULE_SETTINGS = {
    **{"duration": "10m", "rate": 7, "every": "5m", "for": 20, "no_children": True, "rank": "0-2"},
    **{"never_pause": True, "on_slow": "1.5x", "on_hang": "2m", "trace": True, "trace_steps": 4},
    **{"trace_every": "90s", "trace_memory": True, "trace_gpu": False, "max_overhead": "3%"},
}
OTHER_SETTINGS = {"force_ptrace": True, "trace_with": "nsight", "trace_gpu": True, "duration": 600}
SCHEDULE = {"closed": 1, "ready": 2, "record": 3, "repeat": 4, "skip_first": 5}
AS_PADDLE = {"module": "paddle.profiler", "use_direct": False, "args": []}
CONFIGS = {
    "our keys": RULE_SETTINGS,
    "our other keys": OTHER_SETTINGS,
    "other spellings": {
        "on-slow": 2,
        "max-overhead": 0.05,
        "rank": [0, 3],
        "rate": None,
        "output": "a.opprof",
    },
    "make_scheduler": {
        "targets": ["CPU", "gpu"],
        "scheduler": {"make_scheduler": AS_PADDLE | {"kwargs": SCHEDULE}},
        "on_trace_ready": {"export_chrome_tracing": {"kwargs": {"dir_name": "a", "worker_name": "b"}}},
    },
    "a range": {
        "targets": ["CPU"],
        "scheduler": [5, 8],
        "on_trace_ready": {"export_protobuf": {"args": ["a"]}},
    },
    "timer_only": {"timer_only": True},
}
# These take GPU kernels or a throttled cgroup. Another test holds the manual to the metrics that exist.
NOT_SCRAPED = ("opprofd_traced_operator_gpu_seconds_total", "opprofd_job_throttled_seconds_total")
LABELS_OF_THE_HOST = ("container", "pod")


def eventually(condition):
    """The last value of `condition()`, which is false only if two minutes have passed."""
    deadline = time.monotonic() + 120
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return value


def as_flags(settings):
    for key, value in settings.items():
        name = key.replace("_", "-")
        yield (
            {True: f"--{name}", False: f"--no-{name}"}[value] if type(value) is bool else f"--{name}={value}"
        )


def test_settings(holds, job, serve, start, tmp_path):
    """Whether a setting comes as a flag, a key or a keyword, it must reach the daemon as it did."""
    mark = uuid.uuid4().hex
    rule = {"name": "all keys", "command": mark, "user": os.geteuid(), "cgroup": "/", "gpu": False}
    (tmp_path / "rules.json").write_text(json.dumps({"rules": [rule | {"settings": RULE_SETTINGS}]}))
    address = serve("--allow-trace", "--rules", "rules.json").address
    ways = {f"flags: {name}": list(as_flags(CONFIGS[name])) for name in ("our keys", "our other keys")}
    for name, config in CONFIGS.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(config))
        ways[f"config: {name}"] = ["--config", f"{name}.json"]
    keywords = {"for_" if key == "for" else key: value for key, value in RULE_SETTINGS.items()}
    found = {"make_settings": MessageToDict(make_settings(**keywords))}
    with Client(address) as client:

        def settings_of(pid):
            attached = eventually(lambda: [one for one in client.attachments() if pid in one.pids])
            assert attached and client.detach_all()
            return MessageToDict(attached[0].settings)

        found["rule"] = settings_of(job(mark, env={"RANK": "0"}))
        for name, args in ways.items():
            pid = job(env={"RANK": "0"})
            start(sys.executable, "-m", "opprofd", "attach", pid, "--address", address, *args)
            found[name] = settings_of(pid)
    holds("settings", found)


def test_rpcs(holds, serve):
    """`buf breaking` holds their messages."""
    service = service_pb2.DESCRIPTOR.services_by_name["ProfilerService"]
    paths = [f"/{service.full_name}/{method.name}" for method in service.methods]
    paths += ["/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"]
    paths += ["/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", "/no.such.Service/Method"]
    found = {}
    with grpc.insecure_channel(serve().address) as channel:
        for path in paths:
            try:
                next(channel.unary_stream(path)(b"", timeout=3), None)
                found[path] = "served"
            except grpc.RpcError as error:
                found[path] = "unknown" if error.code() == grpc.StatusCode.UNIMPLEMENTED else "served"
    holds("rpcs", found)


def test_metrics(cli, holds, job, serve, simulated_gpu):
    pid = job(script=[HERE / "train.py"], env={"RANK": "0", "SLURM_JOB_ID": "4711"})
    daemon = serve("--allow-trace", "--metrics", "127.0.0.1:0", "--metrics-open", env=simulated_gpu(pid))
    cli("attach", pid, "--trace", "--force-ptrace", "--background", "--address", daemon.address)
    direct, found = urllib.request.build_opener(urllib.request.ProxyHandler({})), {}
    slowest = ("finding_share_ratio", "traced_operator_calls_total", "steps_total", "gpu_throttled_ratio")

    def scrape():
        with direct.open(f"http://{daemon.metrics}/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        for family in families:
            for sample in (sample for sample in family.samples if sample.name not in NOT_SCRAPED):
                labels = found.setdefault(sample.name, {"type": family.type, "labels": {}})["labels"]
                labels |= {label: 1 for label in sample.labels if label not in LABELS_OF_THE_HOST}
        return all(f"opprofd_{name}" in found for name in (*slowest, "operator_self_seconds_total"))

    eventually(scrape)
    holds("metrics", found)


def test_the_manual_still_has_the_metrics_that_cannot_be_scraped_here():
    manual = "".join(page.read_text() for page in (HERE.parents[1] / "docs").rglob("*.md"))
    assert {*NOT_SCRAPED, *LABELS_OF_THE_HOST} <= set(re.findall(r"`(\w+)`", manual))
