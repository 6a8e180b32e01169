"""A small certificate authority, for a first try. Its key is never written, so nothing more can be signed."""

import ipaddress
import secrets
from collections import Counter
from collections.abc import Sequence
from datetime import datetime, timedelta, timezone

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from opprofd.common.errors import UsageError
from opprofd.common.tokens import CONTROL_UNIT, MAX_CERTIFICATE_BYTES, USER_UNIT

_VALID = timedelta(days=365)
_CLOCK_SLACK = timedelta(days=1)
_PEM = serialization.Encoding.PEM
_FOR_CLIENT = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])
_MOST_NAME_BYTES = MAX_CERTIFICATE_BYTES - 1024  # the rest of the certificate takes about half of that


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


def shared_names(hosts: Sequence[str]) -> list[str]:
    """The hosts, or where one handshake could not carry them all, their domains as wildcards."""
    domains = Counter(map(_wildcard, hosts))
    folded = [_wildcard(host) if domains[_wildcard(host)] > 1 else host for host in hosts]
    for names in (list(dict.fromkeys(hosts)), list(dict.fromkeys(folded))):
        size = len(_alternative_names(names).public_bytes())
        if size <= _MOST_NAME_BYTES:
            return names
    raise UsageError(
        f"the hosts' names take {size:,} bytes, and a TLS handshake has room for {_MOST_NAME_BYTES:,}",
        "use shorter names or IP addresses, or make one folder for each part of the cluster",
    )


def _wildcard(host: str) -> str:
    """TLS clients take one only for a single label, and only above a domain of two labels or more."""
    domain = host.partition(".")[2]
    return f"*.{domain}" if "." in domain and isinstance(_host_name(host), x509.DNSName) else host


def _alternative_names(names: Sequence[str]) -> x509.SubjectAlternativeName:
    return x509.SubjectAlternativeName(map(_host_name, names))


def cluster_certificates(names: Sequence[str]) -> dict[str, bytes]:
    """By file name: an authority, the daemons' certificate, and one for each role."""
    authority = _Authority()
    for_server = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    return {
        "ca.crt": authority.pem,
        **authority.issue("server", _name("opprofd daemon"), for_server, _alternative_names(names)),
        **authority.issue("control", _name("control", CONTROL_UNIT), _FOR_CLIENT),
        **authority.issue("read", _name("read"), _FOR_CLIENT),
    }


def user_certificate(user: str) -> tuple[bytes, dict[str, bytes]]:
    """An authority that vouches for this user alone, so that removing it revokes them, and their files."""
    authority = _Authority()
    return authority.pem, authority.issue(user, _name(user, USER_UNIT + user), _FOR_CLIENT)
