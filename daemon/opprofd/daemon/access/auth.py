"""From a token, a certificate or a socket to the caller."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from opprofd.analysis.window.jobs import NO_OWNER
from opprofd.common.errors import UnauthenticatedError, UsageError
from opprofd.common.tokens import CONTROL_UNIT, MAKE_CREDENTIALS, READ_UNIT, USER_UNIT, TokenLine, digest_of
from opprofd.daemon.access.caller import AccessRole, Caller
from opprofd.daemon.access.policy import user_id
from opprofd.daemon.targets.labels import user_name

if TYPE_CHECKING:  # it costs megabytes that a private daemon need not pay
    from cryptography.x509 import Certificate


class Proof(NamedTuple):
    """What a caller has shown."""

    authorization: str | None = None
    certificate_pem: bytes | None = None
    """The client's, which TLS has verified, and after it any that it sent along."""
    on_owners_socket: bool = False
    local_uid: int | None = None
    """On the users' socket, as the kernel gave it."""


class Grant(NamedTuple):
    role: AccessRole
    user: str | None


def grants(control: Iterable[TokenLine], read: Iterable[TokenLine]) -> dict[str, Grant]:
    """By each token's digest."""
    found: dict[str, Grant] = {}
    for role, lines in ((AccessRole.CONTROL, control), (AccessRole.READ, read)):
        for line in lines:
            earlier = found.setdefault(line.digest, Grant(role, line.user))
            if earlier.role != role:
                raise UsageError(
                    "a read-only token is also a control token", f"use different ones; {MAKE_CREDENTIALS}"
                )
            if earlier.user != line.user:
                raise UsageError(
                    f"the token of {earlier.user or 'an operator'} is also that of {line.user or 'an operator'}",
                    "give each a token of their own",
                )
    return found


@dataclass(frozen=True)
class Authenticator:
    tokens: Mapping[str, Grant] = field(default_factory=dict)
    retired_authorities: Sequence["Certificate"] = ()
    """No longer trusted, though connections that were made while they were may still be open."""
    _uids: dict[str, int] = field(default_factory=dict)

    @property
    def has_tokens(self) -> bool:
        return bool(self.tokens)

    def identify(self, proof: Proof) -> Caller:
        """A token, if one is sent, decides."""
        if proof.certificate_pem and self.retired_authorities:
            self._require_trusted(proof.certificate_pem)
        if proof.authorization is not None and self.tokens:
            return self._by_token(proof.authorization)
        if proof.certificate_pem:
            return self._by_certificate(proof.certificate_pem)
        if (uid := proof.local_uid) is not None:
            is_operator = uid in (0, os.geteuid())
            return Caller(AccessRole.CONTROL, f"local user {user_name(uid)}", None if is_operator else uid)
        if proof.on_owners_socket and not self.tokens:
            return Caller(AccessRole.CONTROL, "the socket's owner")
        raise UnauthenticatedError("this daemon needs a token", "give --token-file")

    def _by_token(self, authorization: str) -> Caller:
        scheme, _, token = authorization.partition(" ")
        digest = digest_of(token.strip())  # so the time that the lookup takes tells nothing of any token
        grant = self.tokens.get(digest) if scheme.lower() == "bearer" else None
        if grant is None:
            raise UnauthenticatedError(
                "the daemon does not know this token", "give the --token-file that it was given"
            )
        return self._caller(grant, f"{grant.role.name.lower()} token {digest[:8]}")

    def _by_certificate(self, pem: bytes) -> Caller:
        from cryptography import x509

        subject = x509.load_pem_x509_certificate(pem).subject
        units = {
            str(unit.value) for unit in subject.get_attributes_for_oid(x509.NameOID.ORGANIZATIONAL_UNIT_NAME)
        }
        users = [unit.removeprefix(USER_UNIT) for unit in units if unit.startswith(USER_UNIT)]
        if len(users) > 1:
            raise UnauthenticatedError("this certificate names several users", "use one that names only one")
        may_control = READ_UNIT not in units if users else CONTROL_UNIT in units
        grant = Grant(AccessRole.CONTROL if may_control else AccessRole.READ, users[0] if users else None)
        return self._caller(grant, f"certificate {subject.rfc4514_string()}")

    def _require_trusted(self, pem: bytes) -> None:
        from cryptography import x509
        from cryptography.exceptions import InvalidSignature

        for certificate in x509.load_pem_x509_certificates(pem):
            for authority in self.retired_authorities:
                try:
                    certificate.verify_directly_issued_by(authority)
                except (ValueError, TypeError, InvalidSignature):
                    continue
                raise UnauthenticatedError(
                    "the daemon no longer trusts this certificate", "ask its operator for a new one"
                )

    def _caller(self, grant: Grant, name: str) -> Caller:
        """A name is looked up at its first use, so that one closed account does not spoil a whole file."""
        if grant.user is None:
            return Caller(grant.role, name)
        if grant.user not in self._uids:
            try:
                uid = user_id(grant.user)
            except UsageError:
                uid = NO_OWNER
            if uid >= NO_OWNER:
                raise UnauthenticatedError(
                    f"these credentials are for the user {grant.user}, whom this host does not know",
                    "have them bound to the numeric id",
                )
            self._uids[grant.user] = uid
        return Caller(grant.role, f"user {grant.user} with {name}", self._uids[grant.user])
