"""Flags that several commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from opprofd.analysis.errors import UsageError
from opprofd.analysis.flags import Option

if TYPE_CHECKING:
    from opprofd.client import Client, Credentials

Json = Annotated[bool, Option("--json", help="Print one JSON document on stdout; all else goes to stderr.")]
Jsonl = Annotated[bool, Option("--jsonl", help="Print a JSON report for each interval, one to a line.")]
Top = Annotated[int | None, Option("--top", min=1, metavar="N", help="Rows of each table.")]
Duration = Annotated[
    str | None, Option("--duration", "-d", metavar="TIME", help="Stop after this long, such as 30s or 5m.")
]
Ranks = Annotated[str | None, Option("--rank", metavar="0,3", help="Only these ranks.")]
Output = Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="Where to save the recording.")]
Force = Annotated[bool, Option("--overwrite", "--force", help="Overwrite the output file if it exists.")]
NeverPause = Annotated[
    bool, Option("--never-pause", help="Go without operators where sampling them would need a ptrace stop.")
]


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
    hosts_file: Annotated[Path | None, Option(metavar="FILE", help="Addresses, one to a line.")] = None
    token_file: Annotated[
        Path | None, Option(metavar="FILE", envvar="OPPROFD_TOKEN_FILE", help="The daemon's bearer token.")
    ] = None
    tls_ca: Annotated[
        Path | None,
        Option(metavar="FILE", envvar="OPPROFD_TLS_CA", help="Who signed the daemon's certificate."),
    ] = None
    tls_cert: Annotated[Path | None, Option(metavar="FILE", help="Your client certificate.")] = None
    tls_key: Annotated[Path | None, Option(metavar="FILE", help="Its key.")] = None

    def addresses(self) -> list[str]:
        from opprofd.client.addresses import expand_addresses

        return expand_addresses(self.address or [], self.hosts_file)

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

    def clients(self) -> "list[Client]":
        """For each daemon that was named; there must be one at least."""
        from opprofd.client import Client

        addresses, credentials = self.addresses(), self.credentials()
        if not addresses:
            raise UsageError("no daemon was named", "give --address, or start one with `opprofd serve`")
        return [Client(address, credentials) for address in addresses]


@dataclass(frozen=True)
class Sampling:
    duration: Duration = None
    rate: Annotated[
        float | None,
        Option(
            "--rate", "-r", metavar="HZ", help="Samples a second. Default: 50 for stacks, 100 for operators."
        ),
    ] = None
    every: Annotated[str | None, Option(metavar="TIME", help="Sample once in this time; needs --for.")] = None
    for_: Annotated[str | None, Option("--for", metavar="TIME", help="How long to sample each time.")] = None
    no_children: Annotated[bool, Option("--no-children", help="Leave out the processes' descendants.")] = (
        False
    )
    rank: Ranks = None
    never_pause: NeverPause = False
    force_ptrace: Annotated[bool, Option("--force-ptrace", help="Sample operators by ptrace, not perf.")] = (
        False
    )
    on_slow: Annotated[
        str | None, Option(metavar="1.5x", help="Take a traced window when steps slow down this much.")
    ] = None
    on_hang: Annotated[
        str | None,
        Option(metavar="TIME", help="Save every rank's stacks when the job stands still this long."),
    ] = None


@dataclass(frozen=True)
class Tracing:
    trace: Annotated[
        bool, Option("--trace", help="Load an agent into the job, for exact calls, shapes and GPU kernels.")
    ] = False
    trace_steps: Annotated[int | None, Option(metavar="N", help="Steps in each traced window.")] = None
    trace_every: Annotated[str | None, Option(metavar="TIME", help="Time between traced windows.")] = None
    trace_memory: Annotated[bool, Option("--trace-memory", help="Also trace allocations.")] = False
    trace_gpu: Annotated[
        bool | None,
        Option("--trace-gpu/--no-trace-gpu", help="Trace GPU activity. Default: only for PyTorch with CUDA."),
    ] = None
    trace_with: Annotated[
        str | None, Option(metavar="nsight", help="Start and stop an Nsight capture instead.")
    ] = None
    max_overhead: Annotated[
        str | None, Option(metavar="2%", help="The share of the job's time that tracing may cost.")
    ] = None


@dataclass(frozen=True)
class Reporting:
    output: Output = None
    force: Force = False
    json: Json = False
    top: Top = None


ConfigFile = Annotated[
    Path | None,
    Option("--config", metavar="FILE", help="Settings as JSON, Paddle's form included; flags win."),
]
