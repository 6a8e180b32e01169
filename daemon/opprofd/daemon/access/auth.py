"""Who is calling, and whether their role allows the call."""

import hashlib
import hmac
from collections.abc import Sequence
from dataclasses import dataclass

from opprofd.common.endpoints import CONTROL_UNIT
from opprofd.common.errors import UnauthenticatedError
from opprofd.daemon.access.caller import AccessRole, Caller


@dataclass(frozen=True)
class Authenticator:
    control_tokens: Sequence[str] = ()
    read_tokens: Sequence[str] = ()

    @property
    def has_tokens(self) -> bool:
        return bool(self.control_tokens or self.read_tokens)

    def identify(
        self, authorization: str | None, certificate_pem: bytes | None, on_unix_socket: bool
    ) -> Caller:
        """A token, if one is sent, decides. `certificate_pem` is one that TLS has already verified."""
        if authorization is not None and self.has_tokens:
            return self._by_token(authorization)
        if certificate_pem:
            return _by_certificate(certificate_pem)
        if on_unix_socket and not self.has_tokens:
            return Caller(AccessRole.CONTROL, "the socket's owner")
        raise UnauthenticatedError("this daemon needs a token", "give --token-file")

    def _by_token(self, authorization: str) -> Caller:
        scheme, _, token = authorization.partition(" ")
        sent = token.strip().encode(errors="replace")
        for role, tokens in ((AccessRole.CONTROL, self.control_tokens), (AccessRole.READ, self.read_tokens)):
            if scheme.lower() == "bearer" and any(
                hmac.compare_digest(sent, known.encode()) for known in tokens
            ):
                return Caller(role, f"{role.name.lower()} token {hashlib.sha256(sent).hexdigest()[:8]}")
        raise UnauthenticatedError(
            "the daemon does not know this token", "give the --token-file that it was given"
        )


def _by_certificate(pem: bytes) -> Caller:
    from cryptography import x509  # costs megabytes that a private daemon need not pay

    subject = x509.load_pem_x509_certificate(pem).subject
    units = {unit.value for unit in subject.get_attributes_for_oid(x509.NameOID.ORGANIZATIONAL_UNIT_NAME)}
    return Caller(
        AccessRole.CONTROL if CONTROL_UNIT in units else AccessRole.READ,
        f"certificate {subject.rfc4514_string()}",
    )
