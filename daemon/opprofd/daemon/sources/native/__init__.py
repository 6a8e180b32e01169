"""Operators from outside the job: snapshots of native stacks, unwound and named."""

from opprofd.daemon.sources.native.permissions import check
from opprofd.daemon.sources.native.source import NativeSource

__all__ = ["NativeSource", "check"]
