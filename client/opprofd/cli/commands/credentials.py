from pathlib import Path
from typing import Annotated

from opprofd.common.flags import Argument, Option


def credentials(
    folder: Annotated[Path, Argument(metavar="DIR", help="A new folder for the files.")],
    host: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="A name, IP address or node list that the certificate is for, besides this host; repeatable.",
        ),
    ] = None,
) -> None:
    """Make tokens and certificates for trying `serve` over TCP."""
    import shlex
    import socket

    from opprofd.cli.certificates import write_credentials
    from opprofd.client.addresses import expand_addresses
    from opprofd.common.endpoints import DEFAULT_PORT, parse_endpoint

    hosts = [parse_endpoint(address).host for address in expand_addresses(host or [])]
    hosts += [socket.gethostname(), "localhost", "127.0.0.1", "::1"]
    write_credentials(folder, hosts)
    at = shlex.quote(str(folder))
    print(
        f"wrote tokens and certificates, valid for a year, to {at}\n\n"
        f"on each node:\n  opprofd serve --listen 0.0.0.0:{DEFAULT_PORT} "
        f"--tls-cert {at}/server.crt --tls-key {at}/server.key \\\n"
        f"    --token-file {at}/control.token --read-token-file {at}/read.token\n\n"
        f"from anywhere:\n  opprofd top --address {hosts[0]}:{DEFAULT_PORT} "
        f"--tls-ca {at}/ca.crt --token-file {at}/read.token"
    )
