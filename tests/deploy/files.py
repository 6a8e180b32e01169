"""The files in daemon/deploy, read as their own programs would read them."""

import json
import re
import shlex
from pathlib import Path

import yaml

DEPLOY = Path(__file__).parents[2] / "daemon" / "deploy"
MANIFESTS = [
    manifest
    for path in sorted((DEPLOY / "kubernetes").iterdir())
    for manifest in yaml.safe_load_all(path.read_text())
]
_IMAGE = (DEPLOY / "Dockerfile").read_text().rpartition("FROM ")[2]
ENTRYPOINT = json.loads(re.search(r"^ENTRYPOINT (.*)", _IMAGE, re.MULTILINE)[1])
IMAGE_ENVIRONMENT = re.search(r"^ENV (.*)", _IMAGE, re.MULTILINE)[1].replace("$PATH", "/usr/bin:/bin").split()


def manifest(kind, name="opprofd"):
    return next(each for each in MANIFESTS if (each["kind"], each["metadata"]["name"]) == (kind, name))


def unit_values(name, key):
    """The words of each line that sets `key`."""
    text = (DEPLOY / "systemd" / name).read_text().replace("\\\n", " ")
    return [shlex.split(value) for value in re.findall(rf"^{key}=(.*)", text, re.MULTILINE)]
