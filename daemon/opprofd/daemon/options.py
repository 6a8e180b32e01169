"""The flags of `opprofd serve`. This module is loaded for --help, so it imports nothing slow."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from opprofd.common.flags import Option


@dataclass(frozen=True)
class ServeOptions:
    listen: Annotated[
        list[str] | None,
        Option(
            metavar="ADDR", help="unix:PATH or HOST:PORT; repeatable. Default: a socket in the state folder."
        ),
    ] = None
    user_socket: Annotated[
        str | None,
        Option(metavar="PATH", help="A socket on which every local user may profile their own jobs."),
    ] = None
    state_dir: Annotated[
        Path | None, Option(metavar="DIR", help="For history, the audit log and the attachments to resume.")
    ] = None
    allow_trace: Annotated[
        bool, Option("--allow-trace", help="Let clients and rules load the agent into jobs.")
    ] = False
    rules: Annotated[Path | None, Option(metavar="FILE", help="Attach to matching processes unasked.")] = None
    ready_file: Annotated[
        Path | None, Option(metavar="FILE", help="For a probe: it exists while every rule is able to match.")
    ] = None
    metrics: Annotated[str | None, Option(metavar="HOST:PORT", help="Serve /metrics for Prometheus.")] = None
    metrics_open: Annotated[
        bool, Option("--metrics-open", help="Serve /metrics over plain HTTP to anyone who can reach it.")
    ] = False
    token_file: Annotated[Path | None, Option(metavar="FILE", help="Tokens with the control role.")] = None
    read_token_file: Annotated[Path | None, Option(metavar="FILE", help="Tokens that may only read.")] = None
    tls_cert: Annotated[Path | None, Option(metavar="FILE", help="The daemon's certificate.")] = None
    tls_key: Annotated[Path | None, Option(metavar="FILE", help="Its key.")] = None
    tls_ca: Annotated[
        Path | None, Option(metavar="FILE", help="Demand client certificates signed by this CA.")
    ] = None
    allow_user: Annotated[
        list[str] | None, Option(metavar="USER", help="Profile only this user's processes; repeatable.")
    ] = None
    allow_cgroup: Annotated[
        list[str] | None, Option(metavar="PATH", help="Profile only processes in this cgroup; repeatable.")
    ] = None
    cpu_budget: Annotated[
        str | None,
        Option(metavar="20%", help="Of one core. Default: 10%, and 4% for each further rank up to 35%."),
    ] = None
    max_attachments: Annotated[int, Option(min=1, metavar="N", help="Jobs profiled at one time.")] = 64
    max_subscribers: Annotated[int, Option(min=1, metavar="N", help="Streams open at one time.")] = 256
    history_size: Annotated[str, Option(metavar="SIZE", help="The most disk that history may take.")] = "2GB"
    history_age: Annotated[str, Option(metavar="TIME", help="How long history is kept.")] = "7d"
    host_name: Annotated[
        str | None, Option(metavar="NAME", help="The name by which windows know this node.")
    ] = None
    private: Annotated[bool, Option("--private", hidden=True)] = False
    """The daemon of one client: it keeps nothing on disk, may trace, and stops when its stdin closes."""
