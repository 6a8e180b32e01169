"""What a browser can ask for: the page, the news, and a job's data. Nothing that it sends changes anything."""

import secrets
import socket
from http import HTTPStatus
from importlib.resources import files
from typing import Literal, Protocol
from urllib.parse import urlencode

import msgspec

from opprofd.analysis.exports.html import page_shell
from opprofd.analysis.exports.html.data import page_data
from opprofd.analysis.profile import Profile
from opprofd.cli.live.session import Interruptions
from opprofd.cli.output import note
from opprofd.cli.serving import Serving
from opprofd.common.errors import OpprofdError
from opprofd.common.http_server import Request, Response

_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",  # the link holds the token
    "X-Content-Type-Options": "nosniff",
}


class ListedJob(msgspec.Struct):
    key: str
    name: str
    facts: list[str]
    outcome: str | None
    headline: str


class News(msgspec.Struct):
    text: str = ""
    tone: Literal["live", "stale", "gone"] = "live"
    jobs: list[ListedJob] = []
    job: str = ""
    """The one that was asked for or, if there is no such job, the first."""
    version: str | None = None
    """Of that job's data, if it has any."""


class PageSource(Protocol):
    """Its methods are called on the server's threads."""

    def news(self, job: str) -> News: ...
    def data(self, job: str) -> bytes: ...


class _Unchanging:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._news = News(version=secrets.token_hex(4))

    def news(self, job: str) -> News:
        return self._news

    def data(self, job: str) -> bytes:
        return self._data


class Site:
    def __init__(self, serving: Serving, address: str) -> None:
        self.source: PageSource | None = None
        self._page = page_shell(files(__package__).joinpath("follow.js").read_text("utf-8"))
        tokens = serving.tokens() or [secrets.token_urlsafe(16)]
        self._server = serving.serve(address, "--web-listen", tokens, self._respond)
        endpoint = self._server.endpoint
        if endpoint.host in ("0.0.0.0", "::"):
            endpoint = endpoint._replace(host=socket.gethostname())
        self.link = f"http{'s' * bool(serving.serve_cert)}://{endpoint}/?{urlencode({'token': tokens[0]})}"
        note(f"the page is at {self.link}")

    def show_until_interrupted(self, profile: Profile) -> None:
        with Interruptions().from_signals() as interruptions:
            self.source = _Unchanging(page_data(profile))
            note("Ctrl-C stops serving it")
            interruptions.wait()

    def close(self) -> None:
        self._server.close()

    def _respond(self, request: Request) -> Response:
        source, job = self.source, request.query.get("job", "")
        try:
            if request.path == "/":
                return Response(HTTPStatus.OK, self._page, "text/html; charset=utf-8", _HEADERS)
            if request.path == "/news":
                news = source.news(job) if source else News()
                return Response(HTTPStatus.OK, msgspec.json.encode(news), "application/json", _HEADERS)
            if request.path == "/data" and source:
                return Response(HTTPStatus.OK, source.data(job), "application/gzip", _HEADERS)
        except OpprofdError as error:
            return Response(HTTPStatus.SERVICE_UNAVAILABLE, error.cause.encode(), headers=_HEADERS)
        return Response(HTTPStatus.NOT_FOUND, b"the page is at /\n", headers=_HEADERS)
