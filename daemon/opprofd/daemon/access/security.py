"""The daemon's tokens and certificates, as its files held them when they were last read."""

import ssl
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import grpc

from opprofd.common.endpoints import Endpoint
from opprofd.common.errors import UsageError
from opprofd.common.text import read_text
from opprofd.common.tokens import MAKE_CREDENTIALS, MAX_CERTIFICATE_BYTES, read_accepted_tokens
from opprofd.daemon.access.auth import Authenticator, Grant, grants
from opprofd.daemon.options import ServeOptions

if TYPE_CHECKING:
    from cryptography.x509 import Certificate


@dataclass(frozen=True)
class _Tls:
    for_grpc: grpc.ServerCertificateConfiguration
    for_http: ssl.SSLContext
    chain: list["Certificate"]
    authorities: list["Certificate"]


class Security:
    """Any thread may read it."""

    def __init__(self, options: ServeOptions) -> None:
        self._options = options
        self.authenticator = Authenticator(_read_grants(options))
        self._tls = _read_tls(options)
        self.reload_failed = False
        """Whether the latest SIGHUP found a bad file, be it of tokens, certificates or rules."""

    def reload(self) -> None:
        """Changes nothing if it raises."""
        tokens, tls = _read_grants(self._options), _read_tls(self._options)
        retired = []
        if tls and self._tls:
            if tls.chain != self._tls.chain and _end(tls.chain) < time.time():
                raise UsageError(f"{self._options.tls_cert} has expired", "give a certificate that is valid")
            # A renewed authority has the old one's key, and so still vouches for what that signed.
            keys = [authority.public_key() for authority in tls.authorities]
            earlier = [*self.authenticator.retired_authorities, *self._tls.authorities]
            retired = [authority for authority in earlier if authority.public_key() not in keys]
        self.authenticator, self._tls = Authenticator(tokens, retired), tls

    @property
    def http_tls(self) -> ssl.SSLContext | None:
        return self._tls.for_http if self._tls else None

    def grpc_tls(self) -> grpc.ServerCredentials | None:
        """For one port. gRPC asks before each handshake whether the certificates have changed."""
        if (served := self._tls) is None:
            return None

        def changed() -> grpc.ServerCertificateConfiguration | None:
            nonlocal served
            latest = self._tls
            if latest is None or latest is served:
                return None
            served = latest
            return latest.for_grpc

        needs_certificates = self._options.tls_ca is not None
        # The stubs do not know that None means no change.
        return grpc.dynamic_ssl_server_credentials(served.for_grpc, changed, needs_certificates)  # type: ignore[arg-type]

    def certificate_ends(self) -> dict[str, float]:
        """In Unix seconds: the first end in the daemon's own chain, and among its clients' authorities."""
        tls = self._tls
        named = {"server": tls.chain, "client_ca": tls.authorities} if tls else {}
        return {name: _end(certificates) for name, certificates in named.items() if certificates}

    @property
    def has_users(self) -> bool:
        bound = any(grant.user for grant in self.authenticator.tokens.values())
        return bound or self._options.user_socket is not None

    def require_safe(self, endpoint: Endpoint, flag: str, way_out: str = "") -> None:
        if endpoint.is_unix:
            return
        if not (self.authenticator.has_tokens or self._options.tls_ca):
            raise UsageError(
                f"{flag} {endpoint} would be open to anyone who can reach it, other users of this host included",
                f"add --token-file, or --tls-ca for client certificates{way_out}; {MAKE_CREDENTIALS}",
            )
        if not endpoint.is_loopback and self._tls is None:
            raise UsageError(
                f"{flag} {endpoint} would send tokens and stacks over the network in the clear",
                f"add --tls-cert and --tls-key{way_out}; {MAKE_CREDENTIALS}",
            )


def _read_grants(options: ServeOptions) -> dict[str, Grant]:
    paths = options.token_file, options.read_token_file
    return grants(*(read_accepted_tokens(path) if path else [] for path in paths))


def _read_tls(options: ServeOptions) -> _Tls | None:
    if options.tls_cert is None or options.tls_key is None:
        if options.tls_cert or options.tls_key or options.tls_ca:
            raise UsageError(
                "TLS needs the daemon's certificate and key",
                f"give --tls-cert and --tls-key; {MAKE_CREDENTIALS}",
            )
        return None
    from cryptography import x509
    from cryptography.hazmat.primitives.serialization import Encoding

    paths = {"--tls-key": options.tls_key, "--tls-cert": options.tls_cert, "--tls-ca": options.tls_ca}
    key, certificate, ca = texts = _read_all(paths)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(options.tls_cert, options.tls_key, password="")
        if options.tls_ca:
            context.load_verify_locations(options.tls_ca)
            context.verify_mode = ssl.CERT_REQUIRED
        chain = x509.load_pem_x509_certificates(certificate)
        authorities = x509.load_pem_x509_certificates(ca) if ca else []
    except (OSError, ValueError) as error:
        names = ", ".join(str(path) for path in paths.values() if path)
        raise UsageError(
            f"the TLS files cannot be used ({names}): {getattr(error, 'reason', None) or error}",
            f"give PEM files, and the unencrypted key that belongs to the certificate; {MAKE_CREDENTIALS}",
        ) from None
    if _read_all(paths) != texts:  # `ssl` reads them for itself, so what it has checked may be other text
        raise UsageError("the TLS files changed while they were read", "try again once they are written")
    if sum(len(link.public_bytes(Encoding.DER)) for link in chain) > MAX_CERTIFICATE_BYTES:
        raise UsageError(
            f"{options.tls_cert} is too large for a TLS handshake",
            "name fewer hosts in it, or their domain as *.DOMAIN; `opprofd credentials DIR` does that by itself",
        )
    for_grpc = grpc.ssl_server_certificate_configuration([(key, certificate)], ca or None)
    return _Tls(for_grpc, context, chain, authorities)


def _read_all(paths: dict[str, Path | None]) -> list[bytes]:
    return [read_text(path, flag).encode() if path else b"" for flag, path in paths.items()]


def _end(certificates: list["Certificate"]) -> float:
    return min(certificate.not_valid_after_utc.timestamp() for certificate in certificates)
