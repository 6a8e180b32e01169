"""A real Prometheus and `top --metrics`, set up by the shipped files."""

import contextlib
import json
import shutil
import signal
import subprocess
import urllib.parse
from pathlib import Path

import yaml

from tests.support.needs import need_tool
from tests.support.running import Running

DEPLOY = Path(__file__).parents[2] / "daemon" / "deploy"
_ADDRESS, _VERDICTS = "127.0.0.1:9090", "127.0.0.1:9465"


class Prometheus:
    def __init__(self, launcher):
        self._launcher = launcher

    def query(self, expression):
        answer = self._get(f"query?{urllib.parse.urlencode({'query': expression})}")
        return answer["result"] if answer else []

    def firing(self):
        return [alert for alert in self._get("alerts")["alerts"] if alert["state"] == "firing"]

    def _get(self, path):
        """None until it has started."""
        command = [
            *self._launcher,
            need_tool("curl"),
            "-s",
            "--noproxy",
            "*",
            f"http://{_ADDRESS}/api/v1/{path}",
        ]
        text = subprocess.run(command, capture_output=True, text=True).stdout
        if not text.startswith("{"):
            return None
        assert json.loads(text)["status"] == "success", text
        return json.loads(text)["data"]


@contextlib.contextmanager
def monitored(folder, keys, nodes, launcher):
    """Only the targets and the waiting times differ from the files. `launcher` enters a network of its own."""
    config = yaml.safe_load((DEPLOY / "prometheus" / "prometheus.yml").read_text())
    config["global"] |= {"scrape_interval": "1s", "evaluation_interval": "1s"}
    targets = [f"{node}:7879" for node in nodes], [_VERDICTS]
    for scrape, own in zip(config["scrape_configs"], targets, strict=True):
        scrape["static_configs"] = [{"targets": own}]
    alerts = yaml.safe_load((DEPLOY / "prometheus" / "alerts.yml").read_text())
    for rule in alerts["groups"][0]["rules"]:
        rule["for"] = "3s"
    for name, document in {"prometheus.yml": config, "alerts.yml": alerts}.items():
        (folder / name).write_text(yaml.safe_dump(document))
    for name in ("ca.crt", "read.token"):
        shutil.copy(keys / name, folder)
    login = ["--address", ",".join(nodes), "--tls-ca", keys / "ca.crt", "--token-file", keys / "read.token"]
    tls = ["--serve-cert", keys / "server.crt", "--serve-key", keys / "server.key"]
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={_ADDRESS}"]
    with Running("top", "--metrics", _VERDICTS, *login, *tls, launcher=launcher) as top:
        server = subprocess.Popen(
            [*launcher, need_tool("prometheus"), *flags], cwd=folder, stderr=subprocess.DEVNULL
        )
        try:
            prometheus = Prometheus(launcher)
            top.wait_until(lambda: prometheus.query(f"sum(up) == {len(nodes) + 1}"), "the first scrapes")
            yield prometheus
        finally:
            server.kill()
            server.wait()
        top.finish(signal_number=signal.SIGTERM)


def dashboard_queries(job, user):
    """Each panel's title and queries, as Grafana would send them for that job."""
    for panel in json.loads((DEPLOY / "grafana" / "dashboard.json").read_text())["panels"]:
        for target in panel.get("targets", ()):
            expression = target["expr"].replace("$__rate_interval", "5m")
            yield panel["title"], expression.replace("$training_job", job).replace("$user", user)
