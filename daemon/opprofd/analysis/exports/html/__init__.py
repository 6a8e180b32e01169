"""The report as one page that needs no network: its data, and the scripts that draw it."""

import base64
import hashlib
from importlib.resources import files
from string import Template
from typing import BinaryIO

from opprofd.analysis.exports.html.data import page_data
from opprofd.analysis.profile import Profile

# A script may use the folders before its own as it loads, and any other only once it is called.
_SCRIPT_FOLDERS = ("base", "model", "flame", "view")


def write_html(profile: Profile, weight: str | None, file: BinaryIO, against: Profile | None = None) -> None:
    """With `against`, the page opens on what changed from `profile` to that one."""
    file.write(_page(page_data(profile, weight, against)))


def page_shell(live_script: str) -> bytes:
    """The page without data. The script may ask the page's own server for some, and hand it to `app.show`."""
    return _page(b"", live_script)


def _page(data: bytes, live_script: str = "") -> bytes:
    folders = (_joined(f"scripts/{name}") for name in _SCRIPT_FOLDERS)
    script, style = "\n".join(['"use strict";', *folders, "start();", live_script]), _joined("styles")
    page = Template(files(__name__).joinpath("report.html").read_text("utf-8")).substitute(
        script=script,
        script_hash=_digest(script),
        style=style,
        style_hash=_digest(style),
        connect="'self'" if live_script else "'none'",
        data=base64.b64encode(data).decode(),
    )
    return page.encode()


def _joined(folder: str) -> str:
    parts = sorted(files(__name__).joinpath(folder).iterdir(), key=lambda part: part.name)
    return "\n".join(part.read_text("utf-8") for part in parts if part.name.endswith((".js", ".css")))


def _digest(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
