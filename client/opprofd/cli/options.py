"""Flags that several commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NewType

from opprofd.common.endpoints import DEFAULT_PORT
from opprofd.common.errors import UsageError
from opprofd.common.flags import Option

if TYPE_CHECKING:
    from opprofd.client import Client, Credentials, Fleet

Json = Annotated[bool, Option("--json", help="Print one JSON document on stdout; all else goes to stderr.")]
Jsonl = Annotated[bool, Option("--jsonl", help="Print a JSON report for each interval, one to a line.")]
Top = Annotated[int | None, Option("--top", min=1, metavar="N", help="Show at most N rows in each table.")]
Duration = Annotated[
    str | None, Option("--duration", "-d", metavar="TIME", help="Stop after this long, such as 30s or 5m.")
]
Ranks = Annotated[str | None, Option("--rank", metavar="0,3", help="Only these ranks, such as 0,3 or 0-7.")]
JobName = Annotated[
    str | None,
    Option(
        "--job",
        metavar="ID",
        help="Only this job: Slurm's id, a Kubernetes job's name, or an id from `opprofd jobs`.",
    ),
]
Since = Annotated[
    str | None,
    Option(
        metavar="TIME",
        help="Read from a clock time (03:10), from 10m after the start, or from -10m before the end.",
    ),
]
Until = Annotated[str | None, Option(metavar="TIME", help="Read up to this time, written as for --since.")]
Unit = Annotated[str | None, Option(metavar="ms", help="The unit of times in tables: s, ms, us or ns.")]
Output = Annotated[
    Path | None, Option("--output", "-o", metavar="FILE", help="Save the recording in this file.")
]
Force = Annotated[bool, Option("--overwrite", "--force", help="Overwrite the output file if it exists.")]
ConfigFile = Annotated[
    Path | None,
    Option(
        "--config",
        metavar="FILE",
        help="A JSON file of settings, or a Paddle profiler config. Flags override it.",
    ),
]
SettingFlags = NewType("SettingFlags", dict[str, Any])
"""Stands for a flag for each setting that the command does not declare itself. Holds those that were given."""


def job_name(job: str | None) -> str | None:
    """An empty name is most likely a shell variable that was not set, and must not mean all jobs."""
    if job is not None and not job.strip():
        raise UsageError("--job is empty", "give an id from `opprofd jobs`")
    return job and job.strip()


@dataclass(frozen=True)
class Connection:
    address: Annotated[
        list[str] | None,
        Option(
            metavar="ADDR",
            envvar="OPPROFD_ADDRESS",
            help="A daemon: unix:PATH or HOST:PORT. HOST may be a node list, such as n[01-16].",
        ),
    ] = None
    hosts_file: Annotated[Path | None, Option(metavar="FILE", help="Daemon addresses, one to a line.")] = None
    token_file: Annotated[
        Path | None,
        Option(metavar="FILE", envvar="OPPROFD_TOKEN_FILE", help="A file with a token for the daemon."),
    ] = None
    tls_ca: Annotated[
        Path | None,
        Option(metavar="FILE", envvar="OPPROFD_TLS_CA", help="The CA that signed the daemon's certificate."),
    ] = None
    tls_cert: Annotated[Path | None, Option(metavar="FILE", help="Your client certificate.")] = None
    tls_key: Annotated[Path | None, Option(metavar="FILE", help="The key of --tls-cert.")] = None
    port: Annotated[
        int,
        Option(
            metavar="N",
            min=1,
            max=2**16 - 1,
            envvar="OPPROFD_DEFAULT_PORT",  # Kubernetes sets OPPROFD_PORT for a service named opprofd
            help="The port of addresses that have none, and of a Slurm job's nodes.",
        ),
    ] = DEFAULT_PORT

    def addresses(self) -> list[str]:
        from opprofd.client.addresses import expand_addresses

        return expand_addresses(self.address or [], self.hosts_file, self.port)

    def as_typed(self) -> list[str]:
        """The flags that name the same daemons, without the credentials."""
        flags = [word for address in self.address or () for word in ("--address", address)]
        flags += ["--hosts-file", str(self.hosts_file)] if self.hosts_file else []
        return flags + ["--port", str(self.port)] * (self.port != DEFAULT_PORT)

    def credentials(self) -> "Credentials":
        from opprofd.client import Credentials

        return Credentials.from_files(self.token_file, self.tls_ca, self.tls_cert, self.tls_key)

    def client(self) -> "Client":
        """For the one daemon that was named, or else for a private one."""
        from opprofd.client import Client

        addresses = self.addresses()
        if len(addresses) > 1:
            raise UsageError("this command speaks to one daemon", "give one --address")
        return Client(addresses[0], self.credentials()) if addresses else Client()

    def fleet(self, job: str | None = None) -> "Fleet":
        """Of the daemons that were named, or else of those on the nodes that Slurm gave to `job`."""
        from opprofd.client import Fleet
        from opprofd.client.slurm import slurm_addresses

        job = job_name(job)
        addresses, credentials = self.addresses(), self.credentials()
        if not addresses and job is not None:
            addresses = slurm_addresses(job, self.port)
        if not addresses:
            raise UsageError("no daemon was named", "give --address, or start one with `opprofd serve`")
        return Fleet(addresses, credentials)


@dataclass(frozen=True)
class Reporting:
    output: Output = None
    force: Force = False
    json: Json = False
    top: Top = None
