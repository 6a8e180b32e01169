"""A small certificate authority, for a first try. Its key is never written, so nothing more can be signed."""

import ipaddress
import os
import secrets
from collections.abc import Sequence
from datetime import datetime, timedelta, timezone
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from opprofd.common.endpoints import CONTROL_UNIT
from opprofd.common.errors import UsageError

_VALID = timedelta(days=365)
_CLOCK_SLACK = timedelta(days=1)
_PEM = serialization.Encoding.PEM


class _Authority:
    def __init__(self) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = _name(f"opprofd CA {secrets.token_hex(4)}")
        signs_only = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
        self.pem = self._sign(
            self._name, self._key, [x509.BasicConstraints(ca=True, path_length=0), signs_only]
        )

    def issue(self, file_name: str, name: x509.Name, *extensions: x509.ExtensionType) -> dict[str, bytes]:
        key = ec.generate_private_key(ec.SECP256R1())
        return {
            f"{file_name}.crt": self._sign(
                name, key, [x509.BasicConstraints(ca=False, path_length=None), *extensions]
            ),
            f"{file_name}.key": key.private_bytes(
                _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            ),
        }

    def _sign(
        self, name: x509.Name, key: ec.EllipticCurvePrivateKey, extensions: list[x509.ExtensionType]
    ) -> bytes:
        now = datetime.now(timezone.utc)
        builder = (
            x509.CertificateBuilder(self._name, name, key.public_key(), x509.random_serial_number())
            .not_valid_before(now - _CLOCK_SLACK)
            .not_valid_after(now + _VALID)
        )
        identifiers = [
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        ]
        for extension in (*extensions, *identifiers):
            builder = builder.add_extension(
                extension, critical=isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
            )
        return builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM)


def _name(common: str, unit: str = "opprofd") -> x509.Name:
    return x509.Name(
        [
            x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, unit),
            x509.NameAttribute(NameOID.COMMON_NAME, common),
        ]
    )


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        if not host or not host.isascii():
            raise UsageError(
                f"{host!r} cannot stand in a certificate", "give a DNS name or an IP address"
            ) from None
        return x509.DNSName(host)


def write_credentials(folder: Path, hosts: Sequence[str]) -> None:
    authority = _Authority()
    names = x509.SubjectAlternativeName([_host_name(host) for host in dict.fromkeys(hosts)])
    for_server = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    for_client = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])
    files = {
        "ca.crt": authority.pem,
        **authority.issue("server", _name("opprofd daemon"), for_server, names),
        **authority.issue("control", _name("control", CONTROL_UNIT), for_client),
        **authority.issue("read", _name("read"), for_client),
        **{f"{role}.token": f"{secrets.token_hex(32)}\n".encode() for role in ("control", "read")},
    }
    if taken := [name for name in files if os.path.lexists(folder / name)]:
        raise UsageError(f"{folder / taken[0]} already exists", "name a new folder, so that no key is lost")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name, data in files.items():
        with open(os.open(folder / name, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600), "wb") as file:
            file.write(data)
