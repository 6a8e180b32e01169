"""The Python API. See docs/reference/api.md."""

from typing import TYPE_CHECKING

from opprofd.analysis.report import Report
from opprofd.client.aio import AsyncClient
from opprofd.client.block import ProfiledBlock, profile
from opprofd.client.blocking import Client
from opprofd.client.channel import Credentials
from opprofd.client.collector import Collector
from opprofd.client.fleet import Fleet
from opprofd.common.errors import OpprofdError
from opprofd.common.settings import make_settings

if TYPE_CHECKING:
    from opprofd.client.history import read_history
else:

    def __getattr__(name: str) -> object:
        """A job that imports `profile` should not have to load SQLite, which its Python may even lack."""
        if name != "read_history":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from opprofd.client.history import read_history

        return read_history


__all__ = [
    "AsyncClient",
    "Client",
    "Collector",
    "Credentials",
    "Fleet",
    "OpprofdError",
    "ProfiledBlock",
    "Report",
    "make_settings",
    "profile",
    "read_history",
]
