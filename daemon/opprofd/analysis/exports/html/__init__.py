"""The report as one page that needs no network: its data as JSON, and the scripts that draw it."""

import base64
import hashlib
from importlib.resources import files
from string import Template
from typing import BinaryIO

import msgspec

from opprofd.analysis.exports.html.content import page_content
from opprofd.analysis.profile import Profile

_SCRIPTS = ("dom.js", "table.js", "chart.js", "calltree.js", "flame.js", "report.js")


def write_html(profile: Profile, weight: str | None, file: BinaryIO) -> None:
    script, style = "\n".join(map(_asset, _SCRIPTS)), _asset("report.css")
    # With no "<" in it, no name can end the element that holds the data.
    data = msgspec.json.encode(page_content(profile, weight)).decode().replace("<", "\\u003c")
    page = Template(_asset("report.html")).substitute(
        script=script, script_hash=_digest(script), style=style, style_hash=_digest(style), data=data
    )
    file.write(page.encode())


def _asset(name: str) -> str:
    return files(__name__).joinpath(name).read_text("utf-8")


def _digest(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
