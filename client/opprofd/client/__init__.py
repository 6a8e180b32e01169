"""The Python API. See docs/reference/api.md."""

from opprofd.analysis.report import Report
from opprofd.client.aio import AsyncClient
from opprofd.client.block import ProfiledBlock, profile
from opprofd.client.blocking import Client
from opprofd.client.channel import Credentials
from opprofd.client.collector import Collector
from opprofd.client.fleet import Fleet
from opprofd.client.history import read_history
from opprofd.common.errors import OpprofdError
from opprofd.common.settings import make_settings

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
