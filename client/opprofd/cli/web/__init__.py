"""`--web`: the HTML page, served by the client."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from opprofd.cli.serving import Serving
from opprofd.common.errors import UsageError
from opprofd.common.flags import Option

if TYPE_CHECKING:
    from opprofd.cli.web.live import LivePage
    from opprofd.cli.web.site import Site


@dataclass(frozen=True)
class Web(Serving):
    web: Annotated[bool, Option("--web", help="Serve the page on 127.0.0.1, and print its link.")] = False
    web_listen: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Serve the page there. It implies --web.")
    ] = None

    @property
    def is_wanted(self) -> bool:
        return self.web or self.web_listen is not None

    @contextlib.contextmanager
    def site(self) -> Iterator["Site | None"]:
        """Listening, with its link printed, but with nothing to show yet."""
        if not self.is_wanted:
            if self.is_given:
                raise UsageError("the --serve-* flags secure a page, but none is served", "add --web")
            yield None
            return
        from opprofd.cli.web.site import Site

        with contextlib.closing(Site(self, self.web_listen or "127.0.0.1:0")) as site:
            yield site

    @contextlib.contextmanager
    def live_page(self, daemons: Sequence[str] | None = None) -> Iterator["LivePage | None"]:
        """With the flags that name `daemons`, it lists their jobs."""
        with self.site() as site:
            if site is None:
                yield None
                return
            from opprofd.cli.web.live import LivePage

            with contextlib.closing(LivePage(site, daemons)) as page:
                yield page
