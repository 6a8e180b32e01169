import shlex
import socket
from pathlib import Path
from typing import Annotated

from opprofd.common.endpoints import DEFAULT_PORT, parse_endpoint
from opprofd.common.errors import UsageError
from opprofd.common.flags import Argument, Option


def credentials(
    folder: Annotated[
        Path, Argument(metavar="DIR", help="A new folder for the files, or an earlier one to add to.")
    ],
    host: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="A name, IP address or node list that the certificate is for, besides this host; repeatable.",
        ),
    ] = None,
    user: Annotated[
        list[str] | None,
        Option(metavar="USER", help="Add a token that reaches only this user's jobs; repeatable."),
    ] = None,
    certificate: Annotated[
        bool, Option("--certificate", help="Give each --user a client certificate in place of a token.")
    ] = False,
    digests: Annotated[
        bool, Option("--digests", help="Add the digests of its tokens to a folder that lacks them.")
    ] = False,
) -> None:
    """Make tokens and certificates for `serve` over TCP."""
    from opprofd.cli.credentials.folder import add_digests, add_users, check_users

    users, at = list(dict.fromkeys(user or [])), shlex.quote(str(folder))
    check_users(users)
    if certificate and not users:
        raise UsageError("--certificate is for a user", "add --user USER")
    if host or not (digests or (users and (folder / "ca.crt").exists())):
        _create(folder, host or [], at)
    if digests:
        add_digests(folder)
        print(f"the nodes need only {at}/control.digests and {at}/read.digests, and neither token")
    if users:
        add_users(folder, users, certificate)
        files, listing, flag = (
            ("USER.crt and USER.key", "clients.crt", "--tls-ca")
            if certificate
            else ("USER.token", "control.digests", "--token-file")
        )
        print(
            f"give each user {at}/ca.crt and their own {at}/users/{files}\n"
            f"copy {at}/{listing} to the nodes as the daemons' {flag}, and send those SIGHUP"
        )


def _create(folder: Path, specs: list[str], at: str) -> None:
    from opprofd.cli.credentials.certificates import shared_names
    from opprofd.cli.credentials.folder import create
    from opprofd.client.addresses import expand_addresses

    hosts = [parse_endpoint(address).host for address in expand_addresses(specs)]
    hosts += [socket.gethostname(), "localhost", "127.0.0.1", "::1"]
    names = shared_names(hosts)
    create(folder, names)
    print(f"wrote tokens and certificates, valid for a year, to {at}")
    if wildcards := [name for name in names if name.startswith("*")]:
        print(f"the hosts are too many to list in a certificate, so it is for {', '.join(wildcards)}")
    print(
        f"\non each node, which needs only these four files:\n  opprofd serve --listen 0.0.0.0:{DEFAULT_PORT} "
        f"--tls-cert {at}/server.crt --tls-key {at}/server.key \\\n"
        f"    --token-file {at}/control.digests --read-token-file {at}/read.digests\n\n"
        f"from anywhere:\n  opprofd top --address {hosts[0]}:{DEFAULT_PORT} "
        f"--tls-ca {at}/ca.crt --token-file {at}/read.token"
    )
