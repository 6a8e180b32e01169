"""The report as one page that needs no network: its data as JSON, and the scripts that draw it."""

import base64
import hashlib
from importlib.resources import files
from string import Template
from typing import BinaryIO

import msgspec

from opprofd.analysis.exports.html.content import page_content
from opprofd.analysis.profile import Profile

# A script may use the folders before its own as it loads, and any other only once it is called.
_SCRIPT_FOLDERS = ("base", "model", "flame", "view")


def write_html(profile: Profile, weight: str | None, file: BinaryIO) -> None:
    script = "\n".join(
        ['"use strict";', *(_joined(f"scripts/{name}") for name in _SCRIPT_FOLDERS), "start();"]
    )
    style = _joined("styles")
    # With no "<" in it, no name can end the element that holds the data.
    data = msgspec.json.encode(page_content(profile, weight)).decode().replace("<", "\\u003c")
    page = Template(_asset("report.html")).substitute(
        script=script, script_hash=_digest(script), style=style, style_hash=_digest(style), data=data
    )
    file.write(page.encode())


def _asset(name: str) -> str:
    return files(__name__).joinpath(name).read_text("utf-8")


def _joined(folder: str) -> str:
    parts = sorted(files(__name__).joinpath(folder).iterdir(), key=lambda part: part.name)
    return "\n".join(part.read_text("utf-8") for part in parts if part.name.endswith((".js", ".css")))


def _digest(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
